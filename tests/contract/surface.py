"""A module's public names with their kinds and arguments, read the same way from the double and the real one.

As a script: `surface.py MODULE` reads a JSON list of dotted names, and prints what the module has under each.
"""

import ast
import enum
import importlib
import inspect
import json
import re
import sys
import textwrap
import types

_ABSENT = object()
_PROTOCOLS = {"__bool__", "__enter__", "__getitem__", "__init__", "__int__", "__iter__", "__len__"}


def describe(module, name):
    """None where there is no such name."""
    value = module
    for part in name.split("."):
        owner, value = value, getattr(value, part, _ABSENT)
        if value is _ABSENT:
            return None
    if inspect.isclass(value):
        return {"kind": "enum" if hasattr(value, "__members__") else "class"}
    if inspect.isclass(owner) and part in getattr(owner, "__members__", ()):
        return {"kind": "member"}
    if inspect.isdatadescriptor(value):
        return {"kind": "value", "writable": getattr(value, "fset", True) is not None}
    if part == "__init__" and isinstance(value, types.WrapperDescriptorType):
        return {"kind": "function", "overloads": []}  # only the library itself makes these objects
    if callable(value):
        return {"kind": "function", "overloads": _overloads(value)}
    return {"kind": "value", "writable": False}


def _overloads(function):
    """Each is a list of [name, required]. pybind11 states its signatures in the docstring alone."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        parameters = None
    stated = re.findall(r"^(?:\d+\. )?\w+\((?!\*args)(.*)\) -> ", function.__doc__ or "", re.MULTILINE)
    if stated and not inspect.isfunction(function):
        overloads = [[[re.match(r"\w*", p)[0], " = " not in p] for p in _split(line)] for line in stated]
    else:
        overloads = [[[_starred(p), p.default is p.empty] for p in parameters or ()]]
    return [[each for each in overload if each[0] not in ("self", "")] for overload in overloads]


def _starred(parameter):
    return "*" if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) else parameter.name


def _split(parameters):
    while (shorter := re.sub(r"\[[^][]*\]|\([^()]*\)|<[^<>]*>", "", parameters)) != parameters:
        parameters = shorter
    return parameters.split(", ")


def public_surface(double, prefix=""):
    """All that code could use of a module or class of the double, and so all that it is known to use."""
    surface = {}
    for name in _public_names(double):
        value = getattr(double, name, None)
        # An attribute that only instances have stands for a property.
        surface[prefix + name] = describe(double, name) or {"kind": "value", "writable": False}
        # A class under a second name stands for a function that makes one.
        if inspect.isclass(value) and (name == value.__name__ or not hasattr(double, value.__name__)):
            surface |= public_surface(value, f"{prefix}{name}.")
    return surface


def _public_names(double):
    if isinstance(double, types.ModuleType):
        return [name for name in vars(double) if not name.startswith("_") or name == "__version__"]
    if issubclass(double, enum.Enum):
        return list(double.__members__)
    names = set()
    for base in double.__mro__:
        if base.__module__.startswith("tests."):
            names |= {*vars(base), *_instance_attributes(base)}
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def _instance_attributes(cls):
    for member in vars(cls).values():
        if inspect.isfunction(member) and member.__name__ != "<lambda>":
            source = textwrap.dedent(inspect.getsource(member))
            yield from (name for owner, name in attributes_set_in_source(source) if owner == "self")


def names_in_source(source, variable):
    """Each `variable.A.B` in Python source, which covers lines that no test reaches."""
    chains = (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    pattern = re.compile(rf"(?:self\._?)?{variable}\.([\w.]+)")
    return {match[1] for chain in chains if (match := pattern.fullmatch(chain))}


def attributes_set_in_source(source):
    """Pairs of an object's spelling and an attribute. A misspelt one would pass on a plain Python object."""
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return {(ast.unparse(node.value), node.attr) for node in nodes if isinstance(node.ctx, ast.Store)}


def differences(double, real):
    """Each way in which code that works on the double could fail on the real thing."""
    return [f"{name}: {fault}" for name, entry in double.items() if (fault := _fault(entry, real[name]))]


def _fault(double, real):
    if real is None:
        return "does not exist"
    if double["kind"] != real["kind"]:
        return f"is a {real['kind']}, not a {double['kind']}"
    if double.get("writable") and not real["writable"]:
        return "cannot be set"
    if real.get("overloads"):
        parameters = double["overloads"][0]
        for count in range(sum(required for _, required in parameters), len(parameters) + 1):
            given = [name for name, _ in parameters[:count]]
            if not any(_accepts(overload, given) for overload in real["overloads"]):
                return f"takes {real['overloads']}, and not {given}"
    return None


def _accepts(overload, given):
    if len(given) > len(overload) or any(required for _, required in overload[len(given) :]):
        return False
    pairs = zip(given, overload, strict=False)
    return all(name == real or re.fullmatch(r"arg\d+", real) for name, (real, _) in pairs)


if __name__ == "__main__":
    imported = importlib.import_module(sys.argv[1])
    print(json.dumps({name: describe(imported, name) for name in json.load(sys.stdin)}))
