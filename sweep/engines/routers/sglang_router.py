"""SGLang's own router."""

from collections.abc import Sequence

from sweep.engines.base import Flags, Role, Site
from sweep.engines.routers.base import Additions, NativeRouter


class SglangRouter(NativeRouter):
    name = package = "sglang-router"
    command = ("python3", "-m", "sglang_router.launch_router")
    disaggregation_flag = "pd-disaggregation"
    takes_token_ids = False
    parser_program = "from sglang_router.launch_router import parse_router_args as parse"

    def naming(self, role: Role, worker: Site) -> tuple[str, ...]:
        bootstrap = [str(worker.transfer_port)] if role == "prefill" else []
        return *super().naming(role, worker), *bootstrap

    def key_settings(self, role: Role, everyones_flags: Sequence[Flags], key: str) -> Additions:
        """--api-key guards all but health and metrics. With --admin-api-key, /server_info shows the key."""
        for flags in everyones_flags:
            if str(flags.get("tokenizer-worker-num", 1)) != "1" or flags.get("grpc-port"):
                return Additions()  # SGLang refuses a key beside these
            key = flags.get("api-key") or key
        return Additions({"api-key": key})


ROUTER = SglangRouter()
