"""Where the APIs keep a prompt's text. A field that is not listed is taken to hold some too."""

from router.prompts.media.names import MEDIA_FIELDS, PROMPT_MEDIA

# At the top of a body.
PROMPT_FIELDS = ("prompt", "input", "text", "input_ids", "token_ids", "content", "texts", "inputs")
QUERY_FIELDS = ("query", "queries", "text_1", "data_1")
PAIR_FIELDS = (*QUERY_FIELDS, "documents", "items", "text_2", "data_2")
CHAT_PREAMBLE = ("tools", "functions", "documents")
# Each makes the engine's tokens depend on something that the router does not have or run.
OPAQUE_FIELDS = (
    "chat_template",
    "truncate_prompt_tokens",
    "suffix",
    "previous_response_id",
    "previous_input_messages",
)
UNUSUAL_FIELDS = frozenset((*PROMPT_MEDIA, *OPAQUE_FIELDS))
# These may be long, and no model reads them as text.
SETTINGS = frozenset(MEDIA_FIELDS).union(
    ("metadata", "client_metadata", "features", "kv_transfer_params", "ec_transfer_params"),
    ("sampling_params", "options", "custom_logit_processor", "rid", "lora_path", "extra_key"),
    ("stop", "stop_sequences", "stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words"),
    ("structured_outputs", "structural_tag", "grammar", "json_schema", "regex", "ebnf"),
    ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "cache_salt"),
)

# In a message, or a part of one.
TEXT_FIELDS = (
    *("role", "name", "reasoning", "reasoning_content", "thinking"),
    *("text", "refusal", "content", "output", "tool_name"),
)
CALL_FIELDS = ("tool_calls", "arguments", "input", "tool")
NOT_TEXT = frozenset(MEDIA_FIELDS).union(
    ("audio", "video", "cache_control", "annotations", "logprobs"),
    ("signature", "encrypted_content", "reasoning_details", "provider_specific_fields"),
)
KNOWN_FIELDS = NOT_TEXT.union(TEXT_FIELDS, CALL_FIELDS, ["type"])
# A part of any other type counts as media, which errs towards giving no credit.
TEXT_TYPES = (
    *("text", "input_text", "output_text", "refusal", "message"),
    *("thinking", "reasoning", "reasoning_text", "summary_text"),
    *("tool_use", "tool_result", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "redacted_thinking"),
    *("tool_reference", "tool_addition", "tool_removal"),
)
BINARY_TYPES = ("base64", "image", "audio", "redacted_thinking")
