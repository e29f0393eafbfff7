"""Every setting and its default, once. The file, the flags and the manual derive from these."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

CONFIG_VERSION = 1

# An upper bound also keeps out NaN and infinity.
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(gt=0, le=2**53)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**53)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Name = Annotated[str, Meta(min_length=1, max_length=512)]
Secret = Annotated[str, Meta(min_length=1, max_length=4096, extra={"secret": True})]
Ranks = Annotated[int, Meta(gt=0, le=1024)]
Labels = Annotated[dict[Name, Annotated[str, Meta(max_length=512)]], Meta(max_length=64)]

Role = Literal["regular", "prefill", "decode", "encode"]
TransportName = Literal["http", "grpc"]
QueueOrder = Literal["shortest_first", "first_come"]


def about(description: str) -> Meta:
    return Meta(description=description)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of every table of settings."""


class WorkerSpec(Settings, frozen=True, kw_only=True):
    url: Annotated[Name, about("The engine's base URL: http(s):// or grpc(s)://.")]
    kv_events: Annotated[
        Name | None,
        about("A bridge (ws://, wss://), a ZeroMQ publisher (tcp://, ipc://), or 'off'."),
    ] = None
    kv_replay: Annotated[Name | None, about("The replay socket of a ZeroMQ publisher.")] = None
    kv_events_token: Annotated[Secret | None, about("The bridge's bearer token.")] = None
    api_key: Annotated[Secret | None, about("Sent to this worker, and to no other.")] = None
    role: Annotated[Role, about("The worker's part in disaggregated serving.")] = "regular"
    labels: Annotated[Labels, about("A table of labels, for requests and policies.")] = {}
    framework: Annotated[Name | None, about("vllm, sglang, llamacpp or another name.")] = None
    models: Annotated[tuple[Name, ...], about("A list of its models, in place of its own.")] = ()
    block_size: Annotated[Count | None, about("Tokens in a KV block.")] = None
    kv_capacity_tokens: Annotated[Count | None, about("KV cache size of one rank.")] = None
    kv_host_capacity_tokens: Annotated[
        CountOrZero | None, about("The size of one rank's host tier. Unless given: learned.")
    ] = None
    ranks: Annotated[Ranks | None, about("Data-parallel ranks.")] = None
    bootstrap_port: Annotated[Port | None, about("A prefill worker's bootstrap port.")] = None
    kv_connector: Annotated[
        Literal["nixl", "mooncake"], about("How a vLLM prefill worker hands over its KV.")
    ] = "nixl"
    kv_p2p: Annotated[
        Name | None, about("Its p2p KV tier, tcp://HOST:PORT. Turns on transfer hints for it.")
    ] = None
    sampling_defaults: Annotated[
        dict[Name, Any], about("A table of body fields to add where the client left them out.")
    ] = {}

    @property
    def transport(self) -> TransportName:
        return "grpc" if self.url.startswith("grpc") else "http"


class KubernetesPods(Settings, frozen=True, kw_only=True):
    namespace: Annotated[Name | None, about("The pods' namespace; else the router's own.")] = None
    selector: Annotated[Name, about("A label selector, as for kubectl get pods -l.")]
    port: Annotated[Annotated[int, Meta(gt=0, le=65535)], about("The engine's port in a pod.")]
    server: Annotated[Name | None, about("The API server's URL, outside a pod.")] = None
    token_path: Annotated[Name | None, about("A file with a bearer token for it.")] = None
    ca_cert_path: Annotated[Name | None, about("The CA of its certificate.")] = None


class DiscoverySettings(WorkerSpec, frozen=True, kw_only=True):
    """One source, and the settings of the workers that it finds."""

    url: Annotated[Name, about("With kubernetes, each pod's URL.")] = "http://{host}:{port}"
    file: Annotated[Name | None, about("A JSON file that lists workers.")] = None
    dns: Annotated[Name | None, about("A URL; each address of its host is a worker.")] = None
    kubernetes: Annotated[KubernetesPods | None, about("Pods, each of which is a worker.")] = None


class SharedCache(Settings, frozen=True, kw_only=True):
    url: Annotated[Name, about("The Mooncake master's HTTP metrics port: http://HOST:9003.")]
    page_size: Annotated[Count, about("The engines' --page-size.")]
    tp_size: Annotated[Ranks, about("Their tensor-parallel size.")] = 1
    pp_size: Annotated[Ranks, about("Their pipeline-parallel size.")] = 1
    mla: Annotated[bool, about("The model uses multi-head latent attention.")] = False
    eagle: Annotated[bool, about("They use EAGLE speculative decoding.")] = False
    key_prefix: Annotated[
        Annotated[str, Meta(max_length=256)], about("What every object key starts with.")
    ] = ""
    timeout_secs: Annotated[Positive, about("Route without the store after this.")] = 0.05


class ModelSettings(Settings, frozen=True, kw_only=True):
    tokenizer: Annotated[Name | None, about("A Hugging Face name, or a folder.")] = None
    chat_template: Annotated[Name | None, about("The file given to the engines, if any.")] = None
    tool_parser: Annotated[
        Name | None, about("For gRPC workers: a format or none; unset, the template tells.")
    ] = None
    reasoning_parser: Annotated[
        Name | None, about("For gRPC workers: a format or none; unset, the template tells.")
    ] = None
    policy: Annotated[Name | None, about("Overrides the global policy.")] = None
    prefill_policy: Annotated[Name | None, about("Policy for prefill workers.")] = None
    decode_policy: Annotated[Name | None, about("Policy for decode workers.")] = None
    policy_settings: Annotated[dict[str, Any], about("Overrides the global table.")] = {}
    shared_cache: Annotated[SharedCache | None, about("A Mooncake store behind SGLang.")] = None
    shares: Annotated[
        Annotated[dict[Name, Fraction], Meta(max_length=16)],
        about("Canaries: the share of conversations for the workers with each label."),
    ] = {}


class ClientKey(Settings, frozen=True, kw_only=True):
    name: Annotated[Name, about("Stands for the key in logs.")]
    key: Annotated[Secret, about("The secret that clients present.")]
    previous_key: Annotated[Secret | None, about("Also accepted, during a rotation.")] = None
    requests_per_second: Annotated[Positive | None, about("The key's sustained rate.")] = None
    burst: Annotated[Count | None, about("Requests at once; by default, those of a second.")] = None
    max_concurrent_requests: Annotated[Count | None, about("The most requests open at once.")] = (
        None
    )
    tokens_per_minute: Annotated[
        Count | None, about("Its limit on prompt and completion tokens.")
    ] = None
    models: Annotated[
        tuple[Name, ...] | None, about("The models and adapters that it may use; else all.")
    ] = None
    priority: Annotated[
        Annotated[int, Meta(gt=-(10**9), lt=10**9)] | None,
        about("Higher goes first, and lower gets what is left; other requests have 0."),
    ] = None
    weight: Annotated[
        Annotated[float, Meta(ge=1e-3, le=1e6)], about("Its share of a busy fleet, beside others'.")
    ] = 1
    cache_wait_secs: Annotated[NonNegative | None, about("Overrides the global setting.")] = None
    queue_class: Annotated[Name | None, about("The queue class of its requests.")] = None
    cache_group: Annotated[Name | None, about("Keys that name one group share a cache.")] = None
    isolate_cache: Annotated[
        bool | None,
        about("Share no cached prompt with other keys. Unless given: on with several keys."),
    ] = None

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self.key, self.previous_key) if self.previous_key else (self.key,)


class QueueClass(Settings, frozen=True, kw_only=True):
    quantum: Annotated[Count, about("Uncached tokens that the class earns a round.")] = 4096
    queue_policy: Annotated[QueueOrder | None, about("Overrides the global order.")] = None
    queue_size: Annotated[Count | None, about("The most of this class that may wait.")] = None


class ClusterSettings(Settings, frozen=True, kw_only=True):
    url: Annotated[Secret, about("Valkey or Redis: redis://HOST:PORT, or rediss:// for TLS.")]
    password: Annotated[Secret | None, about("The store's password, if not in the URL.")] = None
    namespace: Annotated[Name, about("Starts every key and channel.")] = "warmroute"
    name: Annotated[Name | None, about("This replica's name; else host and admin port.")] = None
    batch_ms: Annotated[
        Annotated[float, Meta(ge=0, le=200)], about("Under load, the time between two messages.")
    ] = 5


class Config(Settings, frozen=True, kw_only=True):
    version: Annotated[Literal[1], about("The version of this file's format.")] = 1

    # Listeners
    host: Annotated[Name, about("The gateway's address; * is every one.")] = "127.0.0.1"
    port: Annotated[Port, about("The gateway's port.")] = 30000
    admin_host: Annotated[Name, about("The admin port's address.")] = "127.0.0.1"
    admin_port: Annotated[Port, about("The admin port.")] = 30001
    gateway_processes: Annotated[
        Annotated[int, Meta(gt=0, le=256)], about("Processes that serve the gateway's port.")
    ] = 1
    reuse_port: Annotated[bool, about("Share the gateway's port with other replicas.")] = False
    cluster: Annotated[ClusterSettings | None, about("Route as one with other replicas.")] = None

    # Fleet
    worker_urls: Annotated[
        tuple[Name, ...], about("The engines' URLs: http(s):// or grpc(s)://.")
    ] = ()
    workers: Annotated[tuple[WorkerSpec, ...], about("The workers.")] = ()
    discovery: Annotated[tuple[DiscoverySettings, ...], about("Sources of more workers.")] = ()
    models: Annotated[dict[Name, ModelSettings], about("Settings by model name.")] = {}
    aliases: Annotated[
        dict[Name, Name], about("A table of further names, each with its model.")
    ] = {}
    min_initial_workers: Annotated[Count, about("Workers to wait for before being ready.")] = 1
    state_dir: Annotated[
        Name | None, about("The folder for what outlives a restart, or 'off'.")
    ] = None

    # Routing
    policy: Annotated[Name, about("The routing policy.")] = "fastest"
    prefill_policy: Annotated[Name | None, about("Policy for prefill workers.")] = None
    decode_policy: Annotated[Name | None, about("Policy for decode workers.")] = None
    policy_settings: Annotated[dict[str, Any], about("The policies' own settings.")] = {}
    classifier: Annotated[Name | None, about("An installed request classifier.")] = None
    allow_pin_headers: Annotated[bool, about("Let clients choose workers by header.")] = False
    allow_priority_headers: Annotated[
        bool, about("Let clients choose priority and queue class by header.")
    ] = False
    session_affinity: Annotated[
        Literal["soft", "hard", "off"], about("How firmly x-session-id keeps its worker.")
    ] = "soft"
    session_ttl_secs: Annotated[Positive, about("An idle session is forgotten after this.")] = 3600
    max_sessions: Annotated[Count, about("Sessions, and stored responses, remembered.")] = 65536
    session_lineage: Annotated[bool, about("Let the selection API show sessions' prefixes.")] = (
        False
    )
    reservation_ttl_secs: Annotated[
        Positive, about("An untouched reservation of the selection API expires after this.")
    ] = 300

    # Disaggregation
    conditional_disaggregation: Annotated[
        bool, about("Let a decode worker that holds most of a prompt compute the rest itself.")
    ] = False
    local_prefill_max_tokens: Annotated[
        Count, about("A decode worker does so only below this many uncached tokens.")
    ] = 2048
    local_prefill_max_share: Annotated[
        Fraction, about("A decode worker does so only below this share of the prompt.")
    ] = 0.7

    # Transfer hints
    p2p_tokens_per_sec: Annotated[
        Annotated[float, Meta(ge=1, le=1e12)],
        about("How fast a worker with kv_p2p copies KV from another."),
    ] = 100_000

    # Prompts and index
    tokenize_timeout_secs: Annotated[
        Positive, about("Route by text when tokenizing takes longer.")
    ] = 1
    render_timeout_secs: Annotated[
        NonNegative, about("Route by text when rendering media takes longer; 0 never renders.")
    ] = 2
    cache_ttl_secs: Annotated[
        Positive, about("How long a prompt counts as cached, if capacity is unknown.")
    ] = 600
    index_memory_mb: Annotated[Count, about("The memory budget of all indexes together.")] = 2048
    indexer_url: Annotated[
        Name | None, about("Take overlaps from the router with this admin port, and read no feed.")
    ] = None
    indexer_token: Annotated[Secret | None, about("That router's admin_read_token.")] = None
    indexer_timeout_secs: Annotated[
        Annotated[float, Meta(gt=0, le=10)], about("Route approximately when it takes longer.")
    ] = 0.1

    # Admission
    max_concurrent_requests: Annotated[
        Count | None, about("The most requests running at once; others wait. -1 or 0 is no limit.")
    ] = None
    worker_max_concurrent_requests: Annotated[
        Count | None, about("The most requests running on one worker's rank.")
    ] = None
    worker_overload_token_usage: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        about("A rank that reports this KV usage is overloaded."),
    ] = None
    worker_overload_waiting_requests: Annotated[
        Count | None, about("A rank that reports this many waiting is overloaded.")
    ] = None
    queue_size: Annotated[CountOrZero, about("Requests that may wait in the router.")] = 1024
    queue_timeout_secs: Annotated[Positive, about("The longest wait in the queue.")] = 60
    cache_wait_secs: Annotated[
        NonNegative | None,
        about(
            "The longest that a long, uncached prompt waits for room in a cache; 0 never waits. "
            "Unless given, the wait follows from the load, up to 20 minutes."
        ),
    ] = None
    keep_alive_in_queue: Annotated[
        bool, about("Send keep-alives to a stream during any long wait, not only for the cache.")
    ] = False
    queue_policy: Annotated[QueueOrder, about("The queue's order.")] = "shortest_first"
    queue_classes: Annotated[dict[Name, QueueClass], about("Classes that share the queue.")] = {}

    # Retries
    retry_max_retries: Annotated[Count, about("Attempts in all, the first included.")] = 5
    retry_initial_backoff_ms: Annotated[
        NonNegative, about("The pause before a worker is first tried again.")
    ] = 50
    retry_max_backoff_ms: Annotated[NonNegative, about("The longest such pause.")] = 2000
    retry_backoff_multiplier: Annotated[
        Annotated[float, Meta(ge=1, le=100)], about("Growth of the pause.")
    ] = 1.5
    retry_jitter_factor: Annotated[Fraction, about("Random share of each pause.")] = 0.2
    retry_budget: Annotated[
        Fraction, about("Share of a model's running requests that may repeat a tried worker.")
    ] = 0.2

    # Health
    health_check_interval_secs: Annotated[Positive, about("Time between probes.")] = 5
    health_check_timeout_secs: Annotated[Positive, about("A probe's deadline.")] = 5
    health_failure_threshold: Annotated[Count, about("Failed probes that eject a worker.")] = 3
    health_success_threshold: Annotated[Count, about("Good probes that bring it back.")] = 2
    load_monitor_interval: Annotated[Positive, about("Seconds between load reports.")] = 2
    cb_failure_threshold: Annotated[Count, about("Failures in a row that open a breaker.")] = 5
    cb_success_threshold: Annotated[
        Count, about("Trials that a half-open breaker admits, and that close it.")
    ] = 2
    cb_timeout_duration_secs: Annotated[
        Positive, about("How long it first stays open; repeats lengthen this.")
    ] = 5

    # Deadlines and limits
    connect_timeout_secs: Annotated[Positive, about("The time to connect to a worker.")] = 3
    first_byte_timeout_secs: Annotated[Positive, about("The wait for a stream's first token.")] = (
        300
    )
    idle_timeout_secs: Annotated[Positive, about("The longest silence within a response.")] = 120
    request_timeout_secs: Annotated[Positive, about("The time for a whole request.")] = 1800
    upstream_pool_idle_timeout_secs: Annotated[
        Positive, about("Idle connections to workers close after this; engines allow 5.")
    ] = 3
    client_head_timeout_secs: Annotated[
        Positive, about("A client's time to send a request's head.")
    ] = 10
    client_body_timeout_secs: Annotated[
        Positive, about("A client's time to send a request's body.")
    ] = 120
    client_keep_alive_secs: Annotated[Positive, about("An idle client is closed after this.")] = 75
    max_head_size: Annotated[Count, about("Bytes in a request's head.")] = 65536
    max_payload_size: Annotated[Count, about("Bytes in a request's body.")] = 128 * 2**20
    max_total_payload_size: Annotated[
        Count, about("Bytes in all the large request bodies held at once.")
    ] = 2**30
    move_memory_mb: Annotated[
        CountOrZero, about("What each process keeps to move streams; 0 turns moves off.")
    ] = 512
    max_json_values: Annotated[Count, about("JSON values and keys in a request's body.")] = (
        2_000_000
    )
    max_connections: Annotated[Count, about("Open client connections.")] = 16384
    shutdown_delay_secs: Annotated[
        NonNegative, about("On SIGTERM, be unready but keep serving for this long.")
    ] = 0
    shutdown_grace_period_secs: Annotated[NonNegative, about("Time to drain on SIGTERM.")] = 180
    upgrade_timeout_secs: Annotated[
        Positive, about("On SIGUSR2, the time for the new daemon to be ready.")
    ] = 120

    # Security
    api_key: Annotated[Secret | None, about("A key that clients must present.")] = None
    client_keys: Annotated[tuple[ClientKey, ...], about("Named keys, with limits.")] = ()
    allow_anonymous: Annotated[
        bool, about("Says that the gateway is meant to be open, with no key.")
    ] = False
    share_cache: Annotated[
        bool, about("Let keys share cached prompts, so that each can test guesses at the others'.")
    ] = False
    count_usage: Annotated[
        bool | None, about("Count tokens by key and model. Unless given: on with client_keys.")
    ] = None
    admin_token: Annotated[
        Secret | None, about("Guards the admin port. If clients need keys, one is made.")
    ] = None
    admin_read_token: Annotated[
        Secret | None, about("Opens only the admin routes that change nothing.")
    ] = None
    allow_kv_transfer_fields: Annotated[
        bool, about("Pass on clients' kv_transfer_params and kv_hints; engines dial out for them.")
    ] = False
    cors_origins: Annotated[
        tuple[Name, ...], about("Web origins, beyond loopback, whose pages may call the gateway.")
    ] = ()
    tls_cert_path: Annotated[Name | None, about("A certificate, to serve both ports over TLS.")] = (
        None
    )
    tls_key_path: Annotated[Name | None, about("The certificate's key.")] = None
    ca_cert_path: Annotated[Name | None, about("Also trust this CA when connecting.")] = None
    shared_key_path: Annotated[
        Name | None, about("A secret file for hashing, the same on all routers and bridges.")
    ] = None

    # Logs
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        about("The least severe lines that are logged."),
    ] = "info"
    record_trace: Annotated[
        Name | None, about("Append the traffic to this file, without text, for `warmroute replay`.")
    ] = None
    slow_request_secs: Annotated[
        Positive, about("A request whose first token takes longer keeps its explanation longer.")
    ] = 5
    metrics_by_worker: Annotated[bool, about("Add metrics for each of up to 256 workers.")] = False
    log_format: Annotated[Literal["console", "json"], about("The form of log lines.")] = "console"
    access_log: Annotated[
        Name | None, about("A file that gets a JSON line for every request; '-': standard output.")
    ] = None

    @property
    def keys(self) -> tuple[ClientKey, ...]:
        """All that clients may present."""
        shared = (ClientKey(name="api_key", key=self.api_key),) if self.api_key else ()
        return (*shared, *self.client_keys)

    @property
    def has_several_keys(self) -> bool:
        return bool(self.api_key) + len(self.client_keys) > 1
