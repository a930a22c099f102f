"""The schema of LingBot-Video's JSON prompt, which a prompt rewriter is asked to fill in.

The keys are those of LingBot-Video's own rewriter. Its captions mostly take the listed values, but not always, so
other values pass. The classes have no docstrings, because those would be sent to the rewriter as part of the schema.
"""

from typing import Annotated

from pydantic import BaseModel, Field

NonEmpty = Annotated[str, Field(min_length=1)]


class Description(BaseModel):
    scene_content_description: NonEmpty = Field(
        description="The whole scene and what happens in it, but not the camera."
    )
    camera_movement_description: str = Field(description="How the camera is placed, and how it moves.")


class Action(BaseModel):
    timestamp: str = Field(description="Such as [0.0s - 2.5s].")
    action: str


class Element(BaseModel):
    name: NonEmpty
    description: NonEmpty
    actions: list[Action]
    location: str = Field(description="Where in the frame.")
    relative_size: str = Field(description="small, medium, large or dominant.")
    shape_and_color: str
    texture: str
    appearance_details: str
    relationship: str = Field(description="To the other elements.")
    orientation: str
    pose: str = Field("", description="This and the fields after it are for people, and empty for all else.")
    expression: str = ""
    clothing: str = ""
    gender: str = ""
    skin_tone_and_texture: str = ""


class Camera(BaseModel):
    color: str = Field(description="Warm, Cool, Mixed, Saturated, Desaturated, Black and White, or one hue.")
    frame_size: str = Field(
        description="Extreme Wide, Wide, Medium Wide, Medium, Medium Close Up, Close Up, Extreme Close Up."
    )
    shot_type_angle: str = Field(description="High angle, Low angle, Dutch angle, Overhead, Aerial, Eye level.")
    lens_size: str = Field(description="Ultra Wide / Fisheye, Wide, Medium, Long Lens, Telephoto.")
    composition: str = Field(description="Center, Balanced, Symmetrical, Left heavy, Right heavy, Short side.")
    lighting: str = Field(
        description="Hard light, Soft light, High contrast, Low contrast, Side light, Backlight, Silhouette."
    )
    lighting_type: str = Field(
        description="Daylight, Sunny, Overcast, Moonlight, Artificial light, Firelight, Mixed light."
    )


class Caption(BaseModel):
    comprehensive_description: Description
    prominent_elements: list[Element]
    camera_info: Camera
    world_knowledge: list[str] = Field(description="Facts that a viewer needs about named people, places or things.")
