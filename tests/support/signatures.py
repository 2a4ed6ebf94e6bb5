"""A module's public functions, spelled so that a test can hold them to another library's."""

import inspect


def signatures_of(module):
    """By name, such as "q k causal=False". Each argument must be allowed by position too."""

    def spelled(p):
        assert p.kind == p.POSITIONAL_OR_KEYWORD
        return p.name if p.default is p.empty else f"{p.name}={p.default}".replace(" ", "")

    signatures = {name: inspect.signature(getattr(module, name)) for name in module.__all__}
    return {name: " ".join(map(spelled, s.parameters.values())) for name, s in signatures.items()}
