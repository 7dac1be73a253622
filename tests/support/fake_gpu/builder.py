"""The double's Builder and OnnxParser. Public names are TensorRT's own, and tests/contract checks each one.

Slots make a misspelt attribute fail, as it does in the real bindings.
"""

import json
import weakref
from dataclasses import dataclass, field
from enum import Enum

import onnx

from tests.support.fake_gpu.engine_format import VERSIONS, serialize_engine

_UNSUPPORTED = {"Col2Im"}


@dataclass
class Workshop:
    """What the builder will meet, and what it has built. A test puts a new one into `builder.workshop`."""

    dla_cores: int = 0
    starts: bool = True
    build_error: str | None = None
    build_warning: str | None = None
    each_step: object = None
    builds: list = field(default_factory=list)


workshop = Workshop()


class _Enum(Enum):
    def __int__(self):
        return self.value


class DeviceType(_Enum):
    GPU = 0
    DLA = 1


class IHostMemory(bytes):
    __slots__ = ()


class IProgressMonitor:
    def __init__(self):
        self._initialised = True

    def phase_start(self, phase_name, parent_phase, num_steps):
        raise NotImplementedError

    def step_complete(self, phase_name, step):
        raise NotImplementedError

    def phase_finish(self, phase_name):
        raise NotImplementedError


class ParserError:
    __slots__ = ("_desc", "_index", "_node")

    def __init__(self, desc, index=-1, node=None):
        self._desc, self._index, self._node = desc, index, node or onnx.NodeProto()

    def desc(self):
        return self._desc

    def node(self):
        return self._index

    def node_name(self):
        return self._node.name

    def node_operator(self):
        return self._node.op_type


class INetworkDefinition:
    __slots__ = ("_model", "_parser", "_strongly_typed")


class OnnxParser:
    __slots__ = ("__weakref__", "_errors", "_network", "_takes_uint8")

    def __init__(self, network, logger):
        self._network, self._errors, self._takes_uint8 = network, [], False

    def set_flag(self, flag):
        self._takes_uint8 = flag.name == "ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA"

    def parse_from_file(self, model):
        if not isinstance(model, str):
            raise TypeError("parse_from_file(): incompatible function arguments")
        loaded = onnx.load(model, format="protobuf")
        unsigned = {
            each.name for each in loaded.graph.initializer if each.data_type == onnx.TensorProto.UINT8
        }
        for index, node in enumerate(loaded.graph.node):
            if node.op_type in _UNSUPPORTED or not onnx.defs.has(node.op_type):
                cause = "Plugin not found, are the plugin name, version, and namespace correct?"
                self._errors.append(ParserError(cause, index, node))
            elif node.op_type == "DequantizeLinear" and unsigned & set(node.input) and not self._takes_uint8:
                self._errors.append(ParserError("Found unsupported input type of UINT8", index, node))
        if not self._errors and self._network._strongly_typed:
            try:
                onnx.shape_inference.infer_shapes(loaded, check_type=True, strict_mode=True)
            except onnx.shape_inference.InferenceError as error:
                self._errors.append(ParserError(str(error)))
        if not self._errors:
            self._network._model, self._network._parser = loaded, weakref.ref(self)
        return not self._errors

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]


class IOptimizationProfile:
    __slots__ = ("_shapes",)

    def set_shape(self, input, min, opt, max):
        if not all(0 <= low <= best <= high for low, best, high in zip(min, opt, max, strict=True)):
            raise ValueError("Shape provided is inconsistent with other shapes")
        self._shapes[input] = (tuple(min), tuple(opt), tuple(max))


class ITimingCache:
    __slots__ = ("__weakref__", "_timed", "_version")

    def serialize(self):
        return IHostMemory(json.dumps([self._version, self._timed]).encode())


class IBuilderConfig:
    __slots__ = ("DLA_core", "_flags", "_monitor", "_profiles", "_timings", "_version", "default_device_type")

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self._profiles.append(dict(profile._shapes))
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        cache = ITimingCache()
        try:
            stored = bytes(serialized_timing_cache)
            cache._version, cache._timed = json.loads(stored) if stored else (self._version, 0)
        except ValueError:
            return None
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._version == self._version:
            self._timings = weakref.ref(cache)
        return cache._version == self._version

    @property
    def progress_monitor(self):
        return self._monitor and self._monitor()

    @progress_monitor.setter
    def progress_monitor(self, monitor):
        assert monitor._initialised
        self._monitor = weakref.ref(monitor)


class _Builder:
    __slots__ = ("_logger",)
    _major = None

    def __init__(self, logger):
        if not workshop.starts:
            logger.log(
                logger.Severity.ERROR, "createInferBuilder: CUDA initialization failure with error: 35"
            )
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._logger = logger

    @property
    def num_DLA_cores(self):  # noqa: N802
        return workshop.dla_cores

    def create_network(self, flags=0):
        network = INetworkDefinition()
        network._strongly_typed = self._major == 11 or bool(flags & 2)
        return network

    def create_builder_config(self):
        config = IBuilderConfig()
        config._flags, config._profiles, config._version = {"TF32"}, [], VERSIONS[self._major]
        config._timings = config._monitor = None
        config.default_device_type, config.DLA_core = DeviceType.GPU, -1
        return config

    def create_optimization_profile(self):
        profile = IOptimizationProfile()
        profile._shapes = {}
        return profile

    def build_serialized_network(self, network, config):
        assert network._parser(), "the parser holds the weights, and was freed before the build"
        assert config._timings is None or config._timings(), "the timing cache was freed before the build"
        assert config._monitor is None or config._monitor(), "the monitor was freed before the build"
        if workshop.build_warning:
            self._logger.log(self._logger.Severity.WARNING, workshop.build_warning)
        if error := _objection(network, config) or _run_steps(config.progress_monitor):
            self._logger.log(self._logger.Severity.ERROR, f"IBuilder::buildSerializedNetwork: {error}")
            return None
        timings = config._timings and config._timings()
        built = {
            "flags": sorted(config._flags),
            "strongly_typed": network._strongly_typed,
            "dla": config.default_device_type is DeviceType.DLA,
            "dla_core": config.DLA_core,
            "timed_before": timings._timed if timings else None,
        }
        if timings:
            timings._timed += 1
        workshop.builds.append(built)
        model = network._model.SerializeToString()
        return IHostMemory(serialize_engine(model, config._profiles, config._version, **built))


def _objection(network, config):
    graph, on_dla = network._model.graph, config.default_device_type is DeviceType.DLA
    precisions = config._flags & {"FP16", "INT8"}
    if network._strongly_typed and precisions:
        return "precision flags are not allowed with a strongly typed network"
    if not network._strongly_typed:
        if "INT8" not in precisions and any(node.op_type == "DequantizeLinear" for node in graph.node):
            return "Int8 precision has been set for a layer, but int8 is not configured in the builder"
        if on_dla and not precisions:
            return "DLA needs FP16 or INT8"
    weights = {tensor.name for tensor in graph.initializer}
    for tensor in (each for each in graph.input if each.name not in weights):
        sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.type.tensor_type.shape.dim]
        if None in sizes and not config._profiles:
            return "Network has dynamic or shape inputs, but no optimization profile has been defined."
        for profile in config._profiles:
            shapes = profile.get(tensor.name, [()])
            if not all(_fits(sizes, shape) for shape in shapes):
                return f"{tensor.name}: the profile's dimensions do not match the input's"
            if on_dla and len(set(shapes)) > 1:
                return "DLA requires all profiles to have the same min, max and opt value"
    return workshop.build_error


def _fits(sizes, shape):
    return len(sizes) == len(shape) and all(a in (None, b) for a, b in zip(sizes, shape, strict=True))


def _run_steps(monitor):
    if monitor:
        monitor.phase_start("Building engine", None, 3)
    for step in range(3):
        if workshop.each_step:
            workshop.each_step()
        if monitor and not monitor.step_complete("Building engine", step):
            return "the build was cancelled"
    return monitor and monitor.phase_finish("Building engine")


def builder_members(major):
    """What the `tensorrt` module of this major version holds for building."""
    flags = {"GPU_FALLBACK": 1, "TF32": 5}
    if major == 10:
        flags = {"FP16": 0, "INT8": 2, "GPU_FALLBACK": 4, "TF32": 7}
    members = [
        type("Builder", (_Builder,), {"__slots__": (), "_major": major}),
        _Enum("BuilderFlag", flags),
        _Enum("OnnxParserFlag", {"ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA": 1}),
        _Enum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1 if major == 10 else 0}),
        DeviceType, IBuilderConfig, IHostMemory, INetworkDefinition, IOptimizationProfile, IProgressMonitor,
        ITimingCache, OnnxParser, ParserError,
    ]  # fmt: skip
    return {member.__name__: member for member in members}
