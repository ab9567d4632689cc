"""One module for each family of mistakes. Each is imported here, which registers its detector."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
