"""Gives tensors their methods and operators: fills in `toolkit.core.seams.functions`."""

from __future__ import annotations

from toolkit.core import apply, backward, creation, interop, reshard
from toolkit.core.seams import functions
from toolkit.ops import statistics
from toolkit.ops.elementwise import arithmetic, logic
from toolkit.ops.elementwise import functions as math
from toolkit.ops.elementwise.cast.op import cast
from toolkit.ops.embedding import op as embedding
from toolkit.ops.embedding.selected_rows import op as selected_rows
from toolkit.ops.indexing import op as indexing
from toolkit.ops.indexing import subscripts
from toolkit.ops.matmul import op as matmul
from toolkit.ops.memory import op as memory
from toolkit.ops.optim.running_sum import op as running_sum
from toolkit.ops.reduce import op as reduce
from toolkit.ops.softmax import log_softmax, softmax
from toolkit.ops.sorting.cumsum import op as cumsum
from toolkit.ops.sorting.order import op as order
from toolkit.ops.views import op as views
from toolkit.ops.views import shapes

functions.apply = apply.apply
functions.backward = backward.backward
functions.settle = backward.settle

functions.gather = reshard.gather
functions.reshard = reshard.reshard
functions.to = creation.to
functions.reduce_for_pickle = creation.reduce_for_pickle
functions.dlpack = interop.to_dlpack
functions.dlpack_device = interop.dlpack_device
functions.cuda_array_interface = interop.cuda_array_interface

functions.full = memory.full
functions.clone = memory.clone
functions.cast = cast
functions.conform = memory.conform
functions.assign = memory.assign
functions.update = memory.update
functions.accumulate = memory.accumulate
functions.add_three = arithmetic.add_three
functions.accumulate_in_float32 = running_sum.accumulate_in_float32

functions.add = arithmetic.add
functions.subtract = arithmetic.subtract
functions.multiply = logic.times
functions.divide = arithmetic.divide
functions.matmul = matmul.matmul
functions.power = arithmetic.power
functions.floor_divide = arithmetic.floor_divide
functions.remainder = arithmetic.remainder
functions.maximum = arithmetic.maximum
functions.minimum = arithmetic.minimum
functions.clamp = arithmetic.clamp
functions.abs = arithmetic.absolute
functions.relu = math.relu
functions.sigmoid = math.sigmoid
functions.tanh = math.tanh
functions.exp = math.exp
functions.log = math.log
functions.sqrt = math.sqrt
functions.rsqrt = math.rsqrt
functions.sin = math.sin
functions.cos = math.cos

functions.compare = logic.compare
functions.bitwise = logic.bitwise
functions.invert = logic.invert
functions.logical_and = logic.logical_and
functions.logical_or = logic.logical_or
functions.logical_xor = logic.logical_xor
functions.logical_not = logic.logical_not
functions.where = logic.where
functions.masked_fill = logic.masked_fill
functions.tril = logic.tril
functions.triu = logic.triu

functions.sum = reduce.total
functions.sum_gradient = reduce.sum_gradient
functions.mean = reduce.mean
functions.max = reduce.largest
functions.min = statistics.smallest
functions.any = statistics.any_of
functions.all = statistics.all_of
functions.logsumexp = statistics.log_sum_exp
functions.var = statistics.variance
functions.std = statistics.deviation
functions.softmax = softmax
functions.log_softmax = log_softmax

functions.reshape = views.reshape
functions.transpose = views.transpose
functions.swap_axes = views.swap_axes
functions.index = subscripts.subscript
functions.squeeze = shapes.squeeze
functions.unsqueeze = shapes.unsqueeze
functions.flatten = shapes.flatten
functions.expand = shapes.expand
functions.split = shapes.split
functions.roll = shapes.roll
functions.concatenate = views.concatenate

functions.gather_along = indexing.gather
functions.scatter = indexing.scatter
functions.scatter_add = indexing.scatter_add
functions.index_select = indexing.index_select
functions.argmax = order.argmax
functions.argmin = order.argmin
functions.argsort = order.argsort
functions.sort = order.sort
functions.topk = order.topk
functions.cumsum = cumsum.cumsum

functions.embedding = embedding.embedding
functions.count_rows = selected_rows.count_rows
functions.merge_rows = selected_rows.merge_rows_op
functions.select_rows = selected_rows.select_rows_op
functions.rows_to_dense = selected_rows.rows_to_dense_op
