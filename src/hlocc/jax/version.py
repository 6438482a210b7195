"""The versions of JAX that hlocc works with. It uses parts of JAX that change between releases."""

from __future__ import annotations

from hlocc.errors import MissingExtraError, UnsupportedError

_FIRST, _BEYOND = (0, 10, 2), (0, 11)


def check_version() -> None:
    try:
        import jax
    except ModuleNotFoundError:
        raise MissingExtraError("compiling a JAX function", "jax") from None
    if not _FIRST <= jax.__version_info__ < _BEYOND:
        first, beyond = (".".join(map(str, version)) for version in (_FIRST, _BEYOND))
        raise UnsupportedError(
            f"hlocc does not work with JAX {jax.__version__}", hint=f"pip install 'jax>={first},<{beyond}'"
        )
