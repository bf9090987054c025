from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Command(_message.Message):
    __slots__ = ("verb", "argument")
    VERB_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    verb: str
    argument: str
    def __init__(self, verb: _Optional[str] = ..., argument: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("exit_code", "text", "remedy")
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    exit_code: int
    text: str
    remedy: str
    def __init__(self, exit_code: _Optional[int] = ..., text: _Optional[str] = ..., remedy: _Optional[str] = ...) -> None: ...
