"""Optional dependencies."""

import importlib.util


class MissingExtra(ModuleNotFoundError):
    pass


def require_extra(extra: str, feature: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtra(
                f"{feature} needs {module}, which comes with the '{extra}' extra: "
                f"pip install '.[{extra}]' in a checkout of fusestep",
                name=module,
            )
