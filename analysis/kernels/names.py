"""Normalizes a kernel's name, which each tool spells differently.

    nsys   void at::native::k<(int)4, f(at::T &)::[lambda(float) (instance 1)]>(int, T2)
    ncu    void k<4, f(T &)::[lambda(float) (instance 1)]>(int, T2)
    torch  void at::native::k<4, f(at::T&)::{lambda(float)#1}>(int, f(at::T&)::{lambda(float)#1})

All three have the key `k<4,f(T&)lambda(float)#1>`. Template arguments stay in it, since two
kernels can differ in only one.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # ncu cuts through `<unnamed>` and `const::[lambda` when it drops what precedes a `::`.
        (r"(?:(?<!\w)<)?\bunnamed>::|\(anonymous namespace\)::", ""),
        (r"\) ?(?:const)?(?:::)?[\[{]?lambda", ")lambda"),
        (r"[\[{]lambda", "lambda"),
        (r" ?\(instance (\d+)\)\]|#(\d+)\}", r"#\1\2"),
        (r"\([\w: ]+\)(?=-?\d)", ""),
        (r"\b(\d+)(?:u|l|ul|ll|ull)\b", r"\1"),
        (r"\btrue\b", "1"),
        (r"\bfalse\b", "0"),
        (r"\]\[abi:", ","),
        (r"\babi:", ""),
        # The return type of a function that holds a lambda, which the torch profiler leaves out.
        (r"(?<=[<,]) ?void (?=(?!const\b)\w)", ""),
        (r"\(void\)", "()"),
        (r", ?>", ">"),  # An empty parameter pack
    )
]
_TOKEN = re.compile(r"[A-Za-z_]\w*::|\w+|::|\S")
_CUT_MARK = re.compile(r"(?:\.\.\.|\u2026|\ufffd+)$")
#: What follows the last whole template argument. It may be half of a namespace or a cast.
_LAST_ARGUMENT = re.compile(r"(?<=[<,])(?:[^<,]|(?<![\w)])<)*$")
#: No namespace is this long, and the names of CUTLASS kernels are.
_LONG_WORD = re.compile(r" ?\w{25,}")
_PLACEHOLDER = re.compile(r"\bT\d+\b")


@dataclass(frozen=True)
class KernelName:
    #: The function and its template arguments.
    key: str
    #: The namespaces that were dropped from the key, in order.
    scopes: tuple[str, ...]
    #: None where the tool did not print them whole.
    parameters: str | None
    #: The tool cut the name short, so that several kernels can have this spelling.
    shortened: bool
    #: The cut fell inside `key`, which is thus only the start of the real one.
    partial: bool

    @property
    def function(self) -> str:
        return re.split(r"[<\[]", self.key, maxsplit=1)[0]


def _text(tokens: list[str]) -> str:
    return re.sub(r" (?=\W)|(?<=\W) ", "", " ".join(tokens))


def _tidy(tokens: list[str]) -> list[str]:
    """Drop the namespaces, and move `const` to the end of its argument.

    Also drop the parameters of a function template that holds a lambda, which one tool writes as
    `T1` and another in full.
    """
    kept: list[str] = []
    consts = [0]
    drop_from: list[int | None] = []
    for token in tokens:
        if token == "const":
            consts[-1] += 1
            continue
        if token.endswith("::"):
            continue
        if token in ",>)":
            kept += ["const"] * consts[-1]
            consts[-1] = 0
        if token in "<(":
            drop_from.append(len(kept) if token == "(" and kept[-1:] == [">"] else None)
            consts.append(0)
        kept.append(token)
        if token in ">)" and drop_from:
            consts.pop()
            if (start := drop_from.pop()) is not None:
                del kept[start:]
    # Inside parameters that would have been dropped, a shortened name has nothing more to tell.
    return kept[: next((start for start in drop_from if start is not None), len(kept))]


def _members_only(tokens: list[str]) -> list[str]:
    """Shorten `Gemm<...>::Params` to `Params`, as ncu does with `T1::Params`."""
    kept: list[str] = []
    templates: list[int] = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        kept.append(token)
        if token == "<":
            templates.append(len(kept) - 2)
        elif token == ">" and templates:
            start = templates.pop()
            if following == "::":
                del kept[start:]
    return kept


def _parts(text: str) -> tuple[list[str], list[str], int]:
    """Split a name into the tokens of its function and parameters, and count open brackets."""
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    tokens = _TOKEN.findall(text)
    start, end, depth = 0, len(tokens), 0
    for position, token in enumerate(tokens):
        if depth == 0 and position < end:
            if token == "(":
                end = position
            # A kernel returns void, which may be written `enable_if<...>::type`.
            elif token == "void" or (token == "type" and tokens[position - 1] == "::"):
                start = position + 1
        depth += (token in "<(") - (token in ">)")
    return tokens[start:end], tokens[end:], depth


def parse(spelling: str) -> KernelName:
    text = " ".join(spelling.split())
    text, marked = _CUT_MARK.subn("", text)
    function, parameters, unclosed = _parts(text)
    cut = bool(marked) or unclosed > 0
    partial = cut and not parameters
    last = _LAST_ARGUMENT.search(text) if partial and unclosed > 0 else None
    if last and not _LONG_WORD.fullmatch(last[0]):
        function = _parts(text[: last.start()])[0]
    scopes = tuple(token for token in function if token.endswith("::") and token != "::")
    listed = _text(_tidy(_members_only(parameters))) if parameters and not cut else None
    return KernelName(_text(_tidy(function)) or spelling, scopes, listed, cut, partial)


def _within(few: tuple[str, ...], many: tuple[str, ...]) -> bool:
    remaining = iter(many)
    return all(scope in remaining for scope in few)


def _parameters_agree(a: str | None, b: str | None) -> bool:
    if a is None or b is None:
        return True
    return a == b or bool(_PLACEHOLDER.search(a)) != bool(_PLACEHOLDER.search(b))


def may_be_same(a: KernelName, b: KernelName) -> bool:
    """Return whether two names agree in every part that both of them have."""
    if a.partial or b.partial:
        return (a.partial and b.key.startswith(a.key)) or (b.partial and a.key.startswith(b.key))
    return (
        a.key == b.key
        and (_within(a.scopes, b.scopes) or _within(b.scopes, a.scopes))
        and _parameters_agree(a.parameters, b.parameters)
    )
