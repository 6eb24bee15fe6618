"""Call the library through ctypes, rightly and wrongly. The arguments are the shared library and a model."""

import ctypes
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p

OK, INVALID_INPUT, MODEL, CONTEXT_FULL, CANCELLED = 0, 1, 2, 3, 6
TEXT, LENGTH = 0, 3


class LoadOptions(ctypes.Structure):
    _fields_ = (
        ("device", c_char_p),
        ("vram_budget", c_uint64),
        ("ram_budget", c_uint64),
        ("context", c_size_t),
        ("threads", c_size_t),
        ("chat_template", c_char_p),
        ("cancel", c_void_p),
    )


class Message(ctypes.Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p))


class ReplyOptions(ctypes.Structure):
    _fields_ = (
        ("max_tokens", c_size_t),
        ("temperature", c_float),
        ("seed", c_int64),
        ("json_schema", c_char_p),
        ("cancel", c_void_p),
    )


Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_int, c_void_p, c_size_t)
library = ctypes.CDLL(sys.argv[1])
library.emberline_last_error.restype = c_char_p
library.emberline_cancel_new.restype = c_void_p
library.emberline_reply_options.restype = ReplyOptions
library.emberline_chat.argtypes = (c_void_p, POINTER(Message), c_size_t, POINTER(ReplyOptions), Callback, c_void_p)


def chat(model, role=b"user", content=b"Question: Tom has 12 apples", goes_on=lambda: True, **settings):
    options, events = library.emberline_reply_options(), []
    for name, value in {"max_tokens": 7, "temperature": 0, **settings}.items():
        setattr(options, name, value)

    def take(_, event, text, length):
        events.append((event, ctypes.string_at(text, length).decode()))
        return goes_on()

    return library.emberline_chat(model, Message(role, content), 1, options, Callback(take), None), events


def assert_fails(status, expected, cause):
    assert (status, cause in library.emberline_last_error()) == (expected, True), library.emberline_last_error()


model = c_void_p(1)
options = LoadOptions(device=b"cpu", context=64, threads=2, chat_template=b"{{ bos_token }}{{ messages[0].content }}")
assert_fails(library.emberline_model_load(b"./missing.gguf", None, byref(model)), MODEL, b"no such file")
assert model.value is None
assert_fails(library.emberline_model_load(None, None, byref(model)), INVALID_INPUT, b"name is null")
assert_fails(library.emberline_model_load(b"\xff", None, byref(model)), INVALID_INPUT, b"not UTF-8")
assert_fails(library.emberline_model_load(sys.argv[2].encode(), None, None), INVALID_INPUT, b"model is null")
assert library.emberline_model_load(sys.argv[2].encode(), byref(options), byref(model)) == OK

status, events = chat(model)
assert (status, "".join(text for _, text in events), events[-1][0]) == (OK, ", and 12 cats", LENGTH), events
assert "".join(text for _, text in chat(model, json_schema=b'{"const": 42}')[1]) == "42"
assert chat(model, goes_on=lambda: False) == (CANCELLED, [(TEXT, ",")])
cancel = c_void_p(library.emberline_cancel_new())
assert chat(model, goes_on=lambda: library.emberline_cancel(cancel) is not None, cancel=cancel) == (
    CANCELLED,
    [(TEXT, ",")],
)
library.emberline_cancel_free(cancel)

assert_fails(chat(None)[0], INVALID_INPUT, b"model is null")
assert_fails(chat(model, content=None)[0], INVALID_INPUT, b"a message is null")
assert_fails(chat(model, content=b"caf\xe9")[0], INVALID_INPUT, b"not UTF-8")
assert_fails(chat(model, role=b"robot")[0], INVALID_INPUT, b"no role")
assert_fails(chat(model, temperature=float("nan"))[0], INVALID_INPUT, b"temperature")
assert_fails(chat(model, content=b"word " * 100)[0], CONTEXT_FULL, b"context")
assert_fails(library.emberline_chat(model, None, 1, None, Callback(), None), INVALID_INPUT, b"is null")
for pointer in (model, None):
    library.emberline_model_free(pointer)
