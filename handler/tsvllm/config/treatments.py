"""The options of `vllm serve` that do not simply go to vLLM, and what becomes of each."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

_PORT = "`tsvllm serve --host --port`, or TorchServe's inference_address"
_TLS = "the same flag of `tsvllm serve`, or TorchServe's private_key_file and certificate_file"
_CORS = "the same flag of `tsvllm serve`, or TorchServe's cors_allowed_origin"
_FLAG = "the same flag of `tsvllm serve`"
# These belong to the server and not to one model, so a model's YAML is told what to use instead.
SERVER = {
    **dict.fromkeys(("host", "port"), _PORT),
    **dict.fromkeys(("uds", "root_path", "grpc_port", "enable_ssl_refresh"), _FLAG),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), _TLS),
    **dict.fromkeys(("ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"), _FLAG),
    **dict.fromkeys(("allowed_origins", "allowed_methods", "allowed_headers"), _CORS),
    "allow_credentials": _CORS,
    **dict.fromkeys(("h11_max_incomplete_event_size", "h11_max_header_count"), _FLAG),
    "api_key": "VLLM_API_KEY or `tsvllm serve --api-key`, so that no key lies in the model store",
}

# These become a key of ours, and do not reach vLLM.
TRANSLATED = {
    "shutdown_timeout": "limits.drain_timeout_s",
    "disable_uvicorn_access_log": "access_log",
}

# These have nothing to act on here. They are accepted, with this note.
UNUSED = {
    "api_server_count": "each replica has one front end, whatever the count; minWorkers adds more",
    "uvicorn_log_level": "there is no uvicorn; VLLM_LOGGING_LEVEL sets the level of vLLM's log",
    "disable_access_log_for_endpoints": "the access log is off unless you pass --access-log",
}

# These go to vLLM, with this note.
NOTED = {
    "enable_sleep_mode": "the engine can sleep, but /sleep and /wake_up are not served; "
    "--on-demand and handler.standby put it to sleep for you",
}

_OTHER_MACHINES = "it serves no API; run `vllm serve --headless` on the other machines"
# These ask for another kind of server.
REFUSED = {
    "headless": _OTHER_MACHINES,
    "headless_client_handshake_address": _OTHER_MACHINES,
    "grpc": "it is vLLM's own gRPC protocol; TorchServe's is served on --grpc-port",
    "data_parallel_multi_port_external_lb": "run one `tsvllm serve --data-parallel-rank` for each "
    "rank, or leave the option out and the ranks share one port",
}

# These work only through routes of vLLM that are not served.
NEEDS_ROUTES = {
    "profiler_config": "/start_profile and /stop_profile",
    "enable_elastic_ep": "/scale_elastic_ep",
    "enable_fault_tolerance": "/v1/fault_tolerance",
    "weight_transfer_config": "/update_weights",
    "checkpoint_prepare_on_startup": "/checkpoint/restore",
}

# vLLM accepts any key in `override_generation_config`, and then reads only these.
_GENERATION_KEYS = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "skip_special_tokens", "attn_temperature_tuning"),
)
_MEANT = dict.fromkeys(("max_tokens", "max_completion_tokens", "max_length"), "max_new_tokens")


def notes_on(options: Mapping[str, object]) -> Iterator[str]:
    """What the user should know of those options that do not act as they may expect."""
    yield from (f"{key}: {note}" for key, note in (UNUSED | NOTED).items() if options.get(key))
    overrides = options.get("override_generation_config")
    for key in overrides if isinstance(overrides, dict) else ():
        if key not in _GENERATION_KEYS:
            nearest = get_close_matches(str(key), _GENERATION_KEYS, cutoff=0.75)
            advice = "To give a request's field a default, put it under handler.defaults."
            if meant := _MEANT.get(key, nearest[0] if nearest else None):
                advice = f"Use '{meant}'."
            yield f"override_generation_config: vLLM does not read '{key}'. {advice}"
