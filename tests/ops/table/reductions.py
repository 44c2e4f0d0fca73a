from tests.ops.references import softmax
from tests.ops.row import Row, distinct

ROWS = [
    Row("sum", lambda lib, x: x.sum(0), lambda x: x.sum(0), (4, 6)),
    Row("mean", lambda lib, x: x.mean((0, 2)), lambda x: x.mean((0, 2)), (3, 4, 5)),
    Row("max", lambda lib, x: x.max(1), lambda x: x.max(1), distinct(4, 6), torch=lambda lib, x: x.amax(1), exact=True),
    Row("softmax", lambda lib, x: lib.ops.softmax(x), softmax, (4, 6), torch=lambda lib, x: x.softmax(-1)),
]
