"""Element types that exist only below the graph, for products in lower precision."""

from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from rnnc._ir.types import DType


class Narrow(Enum):
    HALF = "float16"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.value)


Element: TypeAlias = DType | Narrow
