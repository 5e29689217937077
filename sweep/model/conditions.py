"""The `when` of a recipe block, a row, an arm, a rule or an eval."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from sweep.core.fields import ConfigBlock, Several
from sweep.engines.base import Role

Keyword = Annotated[str, AfterValidator(str.lower)]


class When(ConfigBlock):
    """Conditions that must all hold. A condition with several values holds if any of them matches."""

    model: Several[str] = ()
    precision: Several[Keyword] = ()
    hardware: Several[str] = ()
    generation: Several[Keyword] = ()
    vendor: Several[Keyword] = ()
    engine: Several[str] = ()
    workload: Several[str] = ()
    row: Several[str] = ()
    arm: Several[str] = ()
    role: Several[Role] = ()
    router: Several[str] = ()
    parallelism: Several[Literal["tp", "tp_ep", "dp_attention"]] = ()
    tp: Several[int] = ()
    ep: Several[int] = ()
    pp: Several[int] = ()
    dp: Several[int] = ()
    replicas: Several[int] = ()
    dp_attention: Several[bool] = ()
    isl: Several[int] = ()
    osl: Several[int] = ()

    def holds(self, facts: dict[str, Any]) -> bool:
        return all(facts[name] in getattr(self, name) for name in self.model_fields_set)
