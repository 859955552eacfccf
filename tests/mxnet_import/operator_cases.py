"""The groups of expressions in operators.txt."""

from pathlib import Path

_, *GROUPS = Path(__file__).with_name("operators.txt").read_text().strip().split("\n\n")
CASES = {title.strip("[]"): expressions for title, *expressions in map(str.splitlines, GROUPS)}

_IN_FLOAT32 = (
    "F.ones(",
    "F.full(",
    "F.arange(",
    "F.zeros(",
    "F.eye(",
    "SoftmaxActivation",
    "InstanceNorm",
    "LRN",
)
IN_FLOAT64 = {
    case: [text for text in texts if not any(word in text for word in _IN_FLOAT32)]
    for case, texts in CASES.items()
}

_UNARY = (
    "arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh erf exp expm1 fix floor log log10 log1p "
    "log2 logical_not rcbrt reciprocal relu rint round rsqrt sigmoid sign sin sinh softsign sqrt tan tanh "
    "hard_sigmoid"
)
_BINARY = "div mod power maximum minimum hypot greater not_equal logical_and"

# x and y are every pair of the edge values.
AT_EDGES = [
    *(f"F.{name}(x)" for name in _UNARY.split()),
    *(f"F.broadcast_{name}(x, y)" for name in _BINARY.split()),
    *(f"F.{name}(F.stack(x, y), axis=0)" for name in ("max", "argmax", "argmin")),
    *(f"F.cast(x, '{name}')" for name in ("int8", "int32", "int64", "float32", "float64")),
    *(f"F.floor(F.{name}(F.clip(x, 0, 1e20)))" for name in ("log2", "log10", "cbrt")),
    *(f"F.arange(0.1, 1.0, 0.1, dtype='{name}')" for name in ("float32", "float64")),
    "F.arange(0.5, 9, 1.5, dtype='int32')",
    "F.contrib.arange_like(x, start=0.3, step=0.1)",
    "F.cast(F.clip(x, -1e9, 1e9), 'uint8')",
    "F.cast(F.cast(x, 'float16'), 'float32')",
    "F.norm(F.clip(F.stack(x, y), -1e30, 1e30), axis=0)",
    "F.clip(x, -0.3, 0.7)",
    "F.smooth_l1(x, scalar=0.7)",
    "x % 0.1",
]

# x and y are [3, 5], up to the largest value of their type.
OF_INTEGERS = [
    *("x + y", "x - y", "x * y", "x / y", "-x", "x * 2.5", "x + 1700000001", "x > 300", "F.add_n(x, y, x)"),
    *("F.sum(x, 1)", "F.mean(x, 1)", "F.cumsum(x, 1)", "F.max(x, 0) * 3", "F.cast(x, 'uint8') + 200"),
    *("F.cast(x, 'float64') - 1700000000.5", "F.cast(F.transpose(x) * 3, 'float64')"),
    "F.contrib.foreach(lambda row, state: (row + state, state * row), x, F.max(y, 0))[0] * 3",
]
