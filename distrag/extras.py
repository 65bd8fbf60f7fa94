"""Advice on installing distrag's extras. It is not on PyPI, so its name would find nothing, or a stranger's package."""


def how_to_add(extra: str) -> str:
    return f"install distrag again with its {extra} extra, as with pip install '.[{extra}]' in its checkout"
