"""For the tuner's child processes: our own samples, cut down to what the stand-in can run."""

import toolkit as tk
from toolkit.ops.attention import samples as attention
from toolkit.ops.matmul import samples as matmul
from toolkit.ops.matmul.grouped import samples as grouped
from toolkit.tuning import trial

attention.DTYPES = matmul.DTYPES = grouped.DTYPES = (tk.float16,)
matmul.FORMS, matmul.RAGGED, matmul.TIMED = {"NT": (False, True)}, matmul.RAGGED[:3], ((1, 136, 200, 72),)
matmul.FEED_FORWARD_ROWS = (200,)
grouped.RAGGED, grouped.TIMED = grouped.RAGGED[:1], ((2, 140, 72, 136),)
attention.SIZES, attention.RAGGED, attention.TIMED = (64,), attention.RAGGED[1:4], ((1, 140, 2),)
trial.RERUNS = 1
