"""How the report writes numbers."""

import math
import re

_EXPONENT = re.compile(r"e\+?(-?)0*(\d+)")
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def percent(share: float) -> str:
    """Never 100% or 0% by rounding alone.

    >>> percent(0.9071), percent(0.99999)
    ('90.7%', '>99.9%')
    """
    if math.isnan(share):
        return "–"
    return ">99.9%" if 0.9995 <= share < 1 else "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def level(alpha: float) -> str:
    return f"{100 * (1 - alpha):.6g}%"


def powers(text: str) -> str:
    """Sizes as a reader who does not program knows them.

    >>> powers("2e-05 to 1.59e+06").split()
    ['2', '×', '10⁻⁵', 'to', '1.59', '×', '10⁶']
    """
    return _EXPONENT.sub(lambda match: "\xa0×\xa010" + (match[1] + match[2]).translate(_SUPERSCRIPTS), text)


def number(value: float, width: float = 0.0) -> str:
    """Words a number with the digits that matter in a range of this `width`.

    >>> number(-1.38574, 1.8), number(20240301.27, 40.0), number(0.000012)
    ('−1.39', '20,240,301.3', '1.2e−05')
    """
    decimals = max(2 - math.floor(math.log10(width)), 0) if 0 < width < math.inf else None
    plain = decimals is not None and decimals <= 8 and abs(value) < 1e15
    return (f"{value:z,.{decimals}f}" if plain else f"{value:.6g}").replace("-", "−")


def p_value(value: float | None) -> str:
    return "" if value is None else "<.01" if value < 0.01 else f"{value:.2f}".removeprefix("0")
