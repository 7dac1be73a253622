"""Imports a user's own Python, which an option names."""

import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from binfeed.core.errors import BinfeedError, library_fault, require_file
from binfeed.core.quiet import library_logs_hidden


def import_user_code(place: str) -> ModuleType:
    """Import a file, which may import its neighbours, or a module, which may lie in the current folder."""
    path = Path(place).absolute() if place.endswith(".py") else None
    if path:
        require_file(Path(place), "The file", "Give its path before the colon.")
    for folder in (os.getcwd(), *([str(path.parent)] if path else [])):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    try:
        with library_logs_hidden():
            if path is None:
                return import_module(place)
            # Under a name of its own, so that a model.py or a timm.py hides no other module.
            module = ModuleType(f"_binfeed_{path.stem}")
            sys.modules[module.__name__], module.__file__ = module, str(path)
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
            return module
    except (Exception, SystemExit) as error:
        way_out = "Modules are looked for in the current folder, beside the file and on PYTHONPATH."
        if isinstance(error, ModuleNotFoundError) and error.name == place:
            way_out += " Published models go by timm:, torchvision:, hf: and hf-hub:."
        elif not isinstance(error, ImportError):
            way_out = 'Correct it, and put any script of its own under if __name__ == "__main__".'
        raise BinfeedError(f"Cannot import {place}: {library_fault(error)}. {way_out}") from error
