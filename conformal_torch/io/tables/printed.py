"""Values as NumPy, PyTorch and R print them, which is how they reach a CSV cell."""

import re

# An atomic group, because a possessive one drops matches before Python 3.11.5.
STRING = r"""'(?>(?:[^'\\]++|\\.)*)'|"(?>(?:[^"\\]++|\\.)*)\""""

_NUMPY_SCALAR = re.compile(rf"np\.(?:str_|float\d\d|u?int\d\d?)\(({STRING}|[^()]*+)\)")
_ARRAY = re.compile(r"(?:tensor|array)\((\[.*\]|[-\d][^,]*+)(?:,\s*+\w++=[^,\]]*)*\)", re.DOTALL)
_R_VECTOR = re.compile(r'c\(([-\d"].*)\)', re.DOTALL)
_EMPTY = ("set()", "character(0)")


def unwrapped(text: str) -> str:
    """`text` without the names of types.

    >>> unwrapped("[np.float32(0.5)]"), unwrapped("tensor([1, 2], device='cuda:0')"), unwrapped('c("a", "b")')
    ('[0.5]', '[1, 2]', '["a", "b"]')
    """
    if "(" not in text:
        return text
    if text in _EMPTY:
        return "[]"
    if array := _ARRAY.fullmatch(text):
        return array[1]
    if vector := _R_VECTOR.fullmatch(text):
        return f"[{vector[1]}]"
    return _NUMPY_SCALAR.sub(r"\1", text)
