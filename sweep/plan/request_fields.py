"""The fields of a completions or chat request in OpenAI's API, vLLM 0.35 and SGLang 0.5.23."""

_NAMES = """
    model max_completion_tokens n best_of stop seed suffix echo temperature top_p presence_penalty
    frequency_penalty logit_bias logprobs top_logprobs response_format tools tool_choice parallel_tool_calls
    functions function_call reasoning reasoning_effort verbosity prediction modalities service_tier
    prompt_cache_key user safety_identifier metadata store

    top_k min_p repetition_penalty repetition_detection length_penalty use_beam_search min_tokens ignore_eos
    stop_token_ids stop_regex no_stop_trim include_stop_str_in_output bad_words allowed_token_ids
    skip_special_tokens spaces_between_special_tokens prompt_logprobs logprob_token_ids return_token_ids
    return_tokens_as_token_ids return_hidden_states return_routed_experts stream_interval
    structured_outputs json_schema regex ebnf guided_json guided_regex guided_choice guided_grammar
    chat_template chat_template_kwargs add_generation_prompt continue_final_message add_special_tokens
    documents truncate_prompt_tokens truncation_side thinking thinking_token_budget include_reasoning
    separate_reasoning stream_reasoning mm_processor_kwargs media_io_kwargs images_config video_config
    min_dynamic_patch max_dynamic_patch use_audio_in_video lora_path priority cache_salt extra_key
    data_parallel_rank vllm_xargs custom_logit_processor custom_params nvext watermark watermarking
    return_token_offsets return_prompt_text return_prompt_token_ids return_meta_info
"""
REQUEST_FIELDS = frozenset(_NAMES.split())
"""Beside the prompt and `max_tokens`. Any other key of a line is the user's own label, and is not sent."""

BOOKKEEPING = {"user": str, "safety_identifier": str, "metadata": dict, "store": bool}
"""These are sent if they have the API's type. They ask no work of the server, so they are in no id."""

AS_IF_ABSENT = {"temperature": 0, "n": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""A request that has these and no other fields is the same as one that has none."""

CHANGE_THE_PROMPT = frozenset(
    {"tools", "functions", "documents", "chat_template", "chat_template_kwargs", "add_generation_prompt"}
    | {"continue_final_message", "add_special_tokens", "truncate_prompt_tokens"}
    | {"reasoning", "reasoning_effort", "thinking"}
)
"""With any of these, only the server can count the prompt's tokens."""
