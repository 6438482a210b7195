"""Valid modules that are extreme in one way each. Those that take an argument take one f32[4], unless they say so."""

ADD = "add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }\n"
X = "x = f32[4] parameter(0)"


def entry(*lines):
    return "ENTRY main {\n" + "\n".join(lines) + "\n}\n"


def listed(items):
    return ",".join(map(str, items))


def chain(length):
    """Doubles x, and then adds x and negates by turns."""
    steps = (f"v{n + 1} = " + (f"negate(v{n})" if n % 2 else f"add(v{n}, x)") for n in range(length))
    return entry(X, "v0 = add(x, x)", *steps)


def doubling_calls(depth):
    """Adds 1, two to the power of `depth` times."""
    first = f"f0 {{ {X} one = f32[4] constant({{1, 1, 1, 1}}) y = add(x, one) }}\n"
    twice = "f{1} {{ {2} y = f32[4] call(x), to_apply=f{0} z = f32[4] call(y), to_apply=f{0} }}\n"
    return first + "".join(twice.format(n, n + 1, X) for n in range(depth))


def nested_loops(depth):
    """Each loop doubles x while its first element is below 8."""
    test = f"""test {{ {X} head = f32[1] slice(x), slice={{[0:1]}} first = f32[] reshape(head)
               eight = f32[] constant(8) less = compare(first, eight), direction=LT }}\n"""
    loops = (f"f{n + 1} {{ {X} y = f32[4] while(x), condition=test, body=f{n} }}\n" for n in range(depth))
    return test + f"f0 {{ {X} y = add(x, x) }}\n" + "".join(loops)


def nested_conditionals(depth, is_doubling=False):
    """Doubles x if its first element is positive. With `is_doubling`, both branches are the level below."""
    level = """f{1} {{ {2} head = f32[1] slice(x), slice={{[0:1]}} first = f32[] reshape(head) zero = f32[] constant(0)
               more = compare(first, zero), direction=GT
               y = f32[4] conditional(more, x, x), true_computation=f{0}, false_computation=f{3} }}\n"""
    levels = (level.format(n, n + 1, X, n if is_doubling else 0) for n in range(depth))
    return f"f0 {{ {X} y = add(x, x) }}\n" + "".join(levels)


def nested_maps(depth):
    """Negates x."""
    maps = (f"f{n + 1} {{ x = f32[] parameter(0) y = f32[] map(x), to_apply=f{n} }}\n" for n in range(depth - 1))
    outer = entry(X, f"y = f32[4] map(x), dimensions={{0}}, to_apply=f{depth - 1}")
    return "f0 { x = f32[] parameter(0) y = negate(x) }\n" + "".join(maps) + outer


def nested_tuples(depth):
    return entry(X, "t0 = negate(x)", *(f"t{n + 1} = tuple(t{n})" for n in range(depth)))


def wide(opcode, count):
    """Joins x + x, x + x + x and so on."""
    sums = (f"v{n + 1} = add(v{n}, x)" for n in range(count - 1))
    operands = listed(f"v{n}" for n in range(count))
    return entry(X, "v0 = add(x, x)", *sums, f"y = {opcode}({operands})" + ", dimensions={0}" * (opcode != "tuple"))


def high_rank(rank, twos):
    """Takes an f32 array whose first `twos` dimensions are 2 and the rest 1. Sums its transpose over the last one."""
    dims = [2] * twos + [1] * (rank - twos)
    return ADD + entry(
        f"x = f32[{listed(dims)}] parameter(0)",
        f"y = transpose(x), dimensions={{{listed(reversed(range(rank)))}}}",
        "zero = f32[] constant(0)",
        f"z = reduce(y, zero), dimensions={{{rank - 1}}}, to_apply=add",
    )


def padded_on_all_sides(rank):
    """Takes an f32 array whose dimensions are all 1."""
    padding = "x".join(["1_1"] * rank)
    return entry(
        f"x = f32[{listed([1] * rank)}] parameter(0)",
        "zero = f32[] constant(0)",
        f"y = pad(x, zero), padding={padding}",
    )


def doubling_concatenates(depth):
    """The first four elements of x, repeated two to the power of `depth` times and reversed."""
    steps = (f"v{n + 1} = concatenate(v{n}, v{n}), dimensions={{0}}" for n in range(depth))
    return entry(X, "v0 = negate(x)", *steps, f"y = reverse(v{depth}), dimensions={{0}}")


def shuffles(count):
    """Takes an f32[30], and reshapes and transposes it again and again, in shapes whose indices never simplify."""
    lines = ["v0 = f32[30] parameter(0)"]
    for n in range(count):
        rows = (2, 5, 3)[n % 3]
        lines += [
            f"a{n} = f32[{rows},{30 // rows}] reshape(v{n})",
            f"b{n} = transpose(a{n}), dimensions={{1,0}}",
            f"v{n + 1} = f32[30] reshape(b{n})",
        ]
    return entry(*lines)


def chained_gathers(count):
    """Takes an s32[4] of indices, and looks each up in it again and again."""
    form = "offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1}"
    return entry("v0 = s32[4] parameter(0)", *(f"v{n + 1} = gather(v0, v{n}), {form}" for n in range(count)))


def on_a_huge_array(*lines, size=1 << 40):
    """`lines` may use `big`, a vector of `size` elements that counts up, and `zero`. There is no argument."""
    return ADD + entry(f"big = f32[{size}] iota(), iota_dimension=0", "zero = f32[] constant(0)", *lines)
