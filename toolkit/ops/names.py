"""What the ledger's table calls the fused and helper ops: the public function or class whose work each does."""

from toolkit.comm.ledger import public_names

_PARTS = {
    "AdamW": "adamw count_step sparse_adamw",
    "KVCache": "cache_write",
    "MoE": "moe_assign moe_kept_weights moe_spread",
    "SGD": "sgd sparse_sgd",
    "SelectedRows": "merge_rows rows_to_dense select_rows",
    "add": "accumulate accumulate_in_float32 add_three",
    "astype": "cast",
    "attention": "pack_qkv packed_attention unpack_qkv varlen_attention",
    "clip_grad_norm_": "clip_to_norm sum_of_squares",
    "copy_": "assign",
    "cross_entropy": "cross_entropy_mean cross_entropy_rows padded_cross_entropy",
    "dropout": "bias_dropout_residual",
    "expand": "broadcast",
    "grouped_matmul": "grouped_matmul_weights",
    "index_select": "take",
    "layer_norm": "add_layer_norm",
    "matmul": "activated_matmul matmul_activation matmul_with_sums",
    "ring_attention": "ring_attention_step ring_finish",
    "scatter_add": "scatter_sum",
    "split_norm": "row_moments",
}

for _name, _parts in _PARTS.items():
    for _part in _parts.split():
        public_names.update({_part: _name, f"{_part}_grad": f"{_name}_grad"})
