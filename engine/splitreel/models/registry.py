"""The families that Splitreel runs. To add one, write its folder and list it here."""

from typing import Annotated

from pydantic import Field

from splitreel.models.family import Family
from splitreel.models.lingbot.family import LingBot
from splitreel.models.wan.family import Wan
from splitreel.schema import ComponentConfig

FAMILIES: tuple[Family, ...] = (Wan(), LingBot())


class PipelineConfig(ComponentConfig):
    """A checkpoint's model_index.json, whose class name decides the family."""

    CLASSES = tuple(name for family in FAMILIES for name in family.pipeline_classes)
    class_name: str = Field(default=CLASSES[0], alias="_class_name")
    boundary_ratio: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None

    @property
    def family(self) -> Family:
        return next(family for family in FAMILIES if self.class_name in family.pipeline_classes)

    def library_and_class(self, component: str) -> tuple[str, str] | None:
        """Returns None for a component that the pipeline was saved without."""
        match (self.model_extra or {}).get(component):
            case [str(library), str(name)]:
                return library, name
        return None
