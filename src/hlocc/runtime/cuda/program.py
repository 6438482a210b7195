"""A program for the GPU. It is loaded at its first call, so that it can be compiled and looked at anywhere."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hlocc.errors import ArgumentError, UnsupportedError
from hlocc.gpu.launches import Step
from hlocc.hlo.arguments import check_arguments
from hlocc.hlo.dtypes import U8
from hlocc.hlo.shapes import Shape
from hlocc.runtime import arrays
from hlocc.runtime.abi import Image
from hlocc.runtime.cuda import device as devices
from hlocc.runtime.cuda.arrays import DeviceArray
from hlocc.runtime.cuda.device import Allocation, Device
from hlocc.runtime.cuda.launcher import Addresses, Launcher
from hlocc.runtime.donation import donated_results


def image_objects(steps: Sequence[Step], names: Sequence[Sequence[str]], modules: Sequence[bytes]) -> tuple[bytes, ...]:
    """An image's objects: the launch plan with the names of each module's kernels, and then the modules' PTX."""
    return pickle.dumps((steps, names)), *modules


class GpuProgram:
    def __init__(self, image: Image) -> None:
        self._image, self._signature = image, image.signature
        self._parameters = [leaf for shape in image.signature.parameters for leaf in shape.leaves()]
        self._results = list(image.signature.result.leaves())
        self._loaded: tuple[Device, Launcher, DeviceArray] | None = None

    def function(self) -> Callable[..., Any]:
        return self._call

    @property
    def temporary_bytes(self) -> tuple[int, int]:
        return self._image.arena_bytes, 0

    def run_into(self, *arguments: object) -> None:
        raise UnsupportedError("a program for the GPU cannot run in the host's memory")

    def _load(self) -> tuple[Device, Launcher, DeviceArray]:
        device, (plan, *modules), data = devices.current(), self._image.objects, self._image.constants
        steps, names = pickle.loads(plan)
        with device.entered():
            constants = DeviceArray.upload(device, np.frombuffer(data, np.uint8), Shape(U8, (len(data),)))
            launcher = Launcher(device, steps, dict(zip(modules, names, strict=True)))
        weakref.finalize(self, device.chores.append, launcher.close)
        return device, launcher, constants

    def _call(self, *arguments: Any, donate: Iterable[int] | None = None) -> Any:
        device, launcher, constants = self._loaded = self._loaded or self._load()
        with device.entered():
            borrowed: list[DeviceArray] = []
            try:
                leaves = self._leaves(device, arguments, borrowed)
                results = self._new_results(device, leaves, donate)
                arena = device.allocate(self._image.arena_bytes)
                given, made = (tuple([array.address for array in each]) for each in (leaves, results))
                launcher.run(Addresses(given, made, constants.address, arena.address))
            finally:
                if foreign := [x.owner for x in borrowed if not isinstance(x.owner, Allocation)]:
                    device.keep_until_done(foreign)
        return arrays.nest(self._signature.result, iter(results))

    def _leaves(self, device: Device, arguments: Sequence[Any], borrowed: list[DeviceArray]) -> list[DeviceArray]:
        """Adds to `borrowed` the arguments that are on the GPU already."""
        names, shapes = self._signature.parameter_names, self._signature.parameters

        def borrow(number: int, shape: Shape, value: Any) -> Any:
            if shape.is_tuple and isinstance(value, tuple | list) and len(value) == len(shape.elements):
                return tuple(borrow(number, *pair) for pair in zip(shape.elements, value, strict=True))
            try:
                array = DeviceArray.borrow(device, value)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise ArgumentError(f"parameter {number} ({names[number]}) cannot be read: {error}") from None
            borrowed.extend([array] if array else [])
            return array or value

        def checkable(value: Any) -> Any:
            if isinstance(value, DeviceArray):
                by_stand_in[id(stand_in := value.stand_in())] = value
                return stand_in
            return tuple(map(checkable, value)) if isinstance(value, tuple) else value

        if len(arguments) == len(shapes):
            arguments = [borrow(k, *pair) for k, pair in enumerate(zip(shapes, arguments, strict=True))]
            if all(isinstance(x, DeviceArray) and x.hlo_shape == s for x, s in zip(arguments, shapes, strict=True)):
                return list(map(DeviceArray.laid_out, arguments, shapes))
        by_stand_in: dict[int, DeviceArray] = {}
        checked = check_arguments(names, shapes, list(map(checkable, arguments)))
        return [
            by_stand_in[id(x)].laid_out(shape) if id(x) in by_stand_in else DeviceArray.upload(device, x, shape)
            for x, shape in zip(checked, self._parameters, strict=True)
        ]

    def _new_results(
        self, device: Device, leaves: list[DeviceArray], donate: Iterable[int] | None
    ) -> list[DeviceArray]:
        """A result that the module aliases starts as its argument, or as a copy unless that was donated."""
        aliases = self._signature.aliases
        donated = () if donate is None else donated_results(self._signature, [x.stand_in() for x in leaves], donate)
        results = []
        for number, shape in enumerate(self._results):
            if number not in aliases:
                results.append(DeviceArray.empty(device, shape))
            else:
                argument = leaves[aliases[number]]
                is_ours = number in donated and isinstance(argument.owner, Allocation) and not argument.owner.is_lent
                results.append(argument if is_ours else argument.copy())
        return results
