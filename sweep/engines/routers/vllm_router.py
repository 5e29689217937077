"""vLLM's own router."""

from sweep.engines.routers.base import NativeRouter


class VllmRouter(NativeRouter):
    name = package = "vllm-router"
    command = ("python3", "-m", "vllm_router.launch_router")
    disaggregation_flag = "vllm-pd-disaggregation"
    parser_program = "from vllm_router.launch_router import parse_router_args as parse"


ROUTER = VllmRouter()
