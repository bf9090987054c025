from robolearn.wire.v1 import robot_pb2 as _robot_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Command(_message.Message):
    __slots__ = ("verb", "argument")
    VERB_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    verb: str
    argument: str
    def __init__(self, verb: _Optional[str] = ..., argument: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("exit_code", "text", "remedy", "data")
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    exit_code: int
    text: str
    remedy: str
    data: bytes
    def __init__(self, exit_code: _Optional[int] = ..., text: _Optional[str] = ..., remedy: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class Glimpse(_message.Message):
    __slots__ = ("spec", "step", "seen", "keypoints", "attention")
    class SeenEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _robot_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_robot_pb2.Tensor, _Mapping]] = ...) -> None: ...
    class KeypointsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _robot_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_robot_pb2.Tensor, _Mapping]] = ...) -> None: ...
    class AttentionEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _robot_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_robot_pb2.Tensor, _Mapping]] = ...) -> None: ...
    SPEC_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    KEYPOINTS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    spec: _robot_pb2.Spec
    step: _robot_pb2.Step
    seen: _containers.MessageMap[str, _robot_pb2.Tensor]
    keypoints: _containers.MessageMap[str, _robot_pb2.Tensor]
    attention: _containers.MessageMap[str, _robot_pb2.Tensor]
    def __init__(self, spec: _Optional[_Union[_robot_pb2.Spec, _Mapping]] = ..., step: _Optional[_Union[_robot_pb2.Step, _Mapping]] = ..., seen: _Optional[_Mapping[str, _robot_pb2.Tensor]] = ..., keypoints: _Optional[_Mapping[str, _robot_pb2.Tensor]] = ..., attention: _Optional[_Mapping[str, _robot_pb2.Tensor]] = ...) -> None: ...
