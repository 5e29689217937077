# The class of a GPU kernel, by its name. A kernel in a CUDA graph has no link to the module that ran it.
# Each of `names` is a regular expression that is looked for in the name, ignoring case. The first match wins.
# `kind` is the part of a step that gets the time. `job` pairs the kernels of two servers where their names differ.

# These come first, because their names hold words that the later rules look for.
- {kind: copy, job: memory copies, names: ['^mem(cpy|set)', '__amd_rocclr_']}
- {kind: other, job: compiled elementwise, names: ['^triton_(poi|red|per|for)_']}
- {kind: gemm, job: matrix product, names: ['^(Custom_)?Cijk_', '^nvjet_', '^triton_tem_']}

- kind: communication
  job: expert dispatch and combine
  names: ['deep_ep', 'pplx', 'mori::', 'EpDispatch', 'EpCombine', 'moeA2A', '_a2a_', 'all_?to_?all', 'internode', 'intranode']
- kind: communication
  job: all-reduce
  names: ['all_?reduce', 'cross_device_reduce', 'quickreduce', 'lamport', 'oneshot', 'twoshot']
- {kind: communication, job: all-gather, names: ['all_?gather']}
- {kind: communication, job: reduce-scatter, names: ['reduce_?scatter']}
- {kind: communication, job: other collectives, names: ['[nr]ccl', 'msccl', 'nvshmem', 'symm_mem']}

- kind: attention
  job: KV cache
  names:
    ['reshape_and_cache', 'concat_and_cache', 'store_?kv', 'store_cache', 'set_(mla_)?kv_buffer', 'AppendPagedKV',
     'gather_cache', 'dequant_cache', 'quant_and_cache']
- kind: attention
  job: sparse index
  names: ['indexer', 'mqa_logits', 'topKPerRow', 'top_k_per_row', 'topk_transform']
- kind: attention
  job: linear attention and state spaces
  names:
    ['delta_rule', 'gdn_', '(?<![a-z])kda', 'causal_conv1d', 'selective_(scan|state)', 'mamba', 'chunk_(fwd|scan|state|cumsum)',
     'chunk_(local_cumsum|scaled_dot)', 'fused_recurrent', 'recompute_w_u', 'solve_tril', 'state_passing']
- kind: attention
  job: attention metadata
  names: ['prepare_varlen', 'kv_indices', 'num_kv_splits', 'get_mla_metadata', 'page_indices', 'slot_mapping', 'block_table']
- kind: attention
  job: attention
  names:
    ['attention', 'attn', 'fmha', 'flash_fwd', 'flash::', 'flash_?mla', '(?<![a-z])mla', 'xqa', 'kernel_mha',
     '(Prefill|Decode)With(Paged|Ragged)?KVCache', 'merge_?states?', 'reduce_segments', '(?<![a-z])pa_(fwd|decode|bf16|fp16)',
     '^_fwd_(grouped_)?kernel(?!_ep_)']

- kind: moe
  job: routing
  names:
    ['topk_?(gating|softmax|sigmoid)', 'grouped_?topk', 'fused_gate', 'routing', 'router', 'moe_?(align|sort|softmax|topk)',
     'sort_expert', 'expert.*(prefix_?sum|offsets?|maps)', 'bitmatrix', '^_topk_forward']
- kind: moe
  job: moving tokens to and from experts
  names: ['moe_sum', 'finalize_?(moe|matmul|kernel)', 'expandInputRows', 'ep_(scatter|gather)', '(pre|post)_reorder', 'moe.*permute']
- kind: moe
  job: experts
  names:
    ['moe', 'expert', 'grouped_?(gemm|mm)', 'm_grouped', 'GroupProblemShape', 'matmul_ogs', 'doActivationKernel',
     '^bmm_(Mx|E\dm\d|Bfloat16|Fp16)', 'deep_gemm::GemmType\)[125]']

- kind: sampling
  job: verifying drafts
  names: ['rejection', 'VerifyTree', 'verify_tree', 'build_tree', 'speculative_?sampling', 'recovered_tokens']
- kind: sampling
  job: choosing tokens
  names:
    ['sampl(e|ing)', 'arg_?max', 'soft_?max', 'gumbel', 'multinomial', 'top_?[kp]', 'min_p', 'temperature', 'penalt', 'logprob',
     'logit_bias', 'token_bitmask', 'distribution_elementwise', 'RadixSort', 'SegmentedSort']

- {kind: other, job: activation, names: ['act_and_mul', 'silu', 'gelu', 'swiglu']}
- kind: gemm
  job: matrix product
  names: ['gemm', 'gemv', 'matmul', 'xmma', 'cublas', 'splitKreduce', 'marlin', 'machete', 'scaled_mm', 'wvSplitK', '(?<![a-z])bmm', '_lora_']

- {kind: other, job: normalisation, names: ['norm']}
- {kind: other, job: rotary embedding, names: ['rotary', '(?<!p)rope']}
- {kind: other, job: quantisation, names: ['quant', 'cvt_fp\d+']}
- {kind: other, job: embedding, names: ['embedding']}
- kind: other
  job: preparing inputs
  names:
    ['prepare_.*input', 'position_kernel', 'token_ids', 'req_to_token', 'alloc_(decode|extend)', 'post_update', 'seq_lens',
     'apply_write_kernel']
- {kind: other, job: elementwise, names: ['at::native', 'at_cuda_detail', 'elementwise', 'cub::', 'rocprim']}
