"""SGLang's own router."""

from sweep.engines.base import Role, Site
from sweep.routers.base import NativeRouter


class SglangRouter(NativeRouter):
    name = package = "sglang-router"
    command = ("python3", "-m", "sglang_router.launch_router")
    disaggregation_flag = "pd-disaggregation"
    takes_token_ids = False
    parser_program = "from sglang_router.launch_router import parse_router_args as parse"

    def naming(self, role: Role, worker: Site) -> tuple[str, ...]:
        bootstrap = [str(worker.transfer_port)] if role == "prefill" else []
        return *super().naming(role, worker), *bootstrap


ROUTER = SglangRouter()
