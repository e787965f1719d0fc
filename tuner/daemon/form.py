"""What a client sends to start or resume a job. The fields come from `tuner.options`."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, create_model

from logs.records import Budget
from tuner.choices import Choices
from tuner.daemon.service import Submission
from tuner.errors import InputError
from tuner.frontend.builtin import BUILTIN_MODELS
from tuner.job.request import budget_of
from tuner.options import BUDGET_OPTIONS, FLAGS, OPTIONS, normalised, parsed

Text = Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f]*$")]
_FIELD_TYPES: dict[Any, Any] = {str: Text, int: int, Path: UploadFile}
_MAX_NAME_LENGTH = 200


def _fields(names: Iterable[str]) -> dict[str, Any]:
    """The type and the description of each, as `create_model` takes them."""
    fields: dict[str, Any] = {}
    for name in names:
        option = OPTIONS[name]
        schema: dict[str, Any] = {"description": option.help, **option.schema}
        if option.kind.written_as == list[str]:
            fields[FLAGS[name]] = list[Text], Field([], **schema)
        else:
            kind = _FIELD_TYPES[option.kind.written_as]
            kind = kind | None if option.default is None else kind
            fields[FLAGS[name]] = kind, Field(option.default, **schema)
        if option.file_field:
            description = f"A saved {option.file_field} output, in place of a {name}'s name."
            fields[option.file_field] = UploadFile | None, Field(None, description=description)
    return fields


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    def options(self) -> dict[str, Any]:
        """A browser sends an empty field for one that was left open."""
        return normalised(parsed({name: value for name, value in self if value != ""}))

    def budget(self) -> Budget:
        options = self.options()
        return budget_of(options.get("trials"), options.get("time_s"))


class JobFields(Fields):
    """Those that are no tuning options."""

    model: UploadFile | None = None
    weights: list[UploadFile] = Field([], description="External weights, named as in the model.")
    builtin: Text | None = Field(
        None, description="In place of an upload.", examples=list(BUILTIN_MODELS)
    )
    key: Text | None = Field(None, description="A request that repeats it makes no second job.")

    def submission(self) -> Submission:
        options = self.options()
        uploads = {name: value.file for name, value in self if hasattr(value, "file")}
        if (self.model and self.builtin) or ("rocminfo" in uploads and "target" in options):
            raise InputError("give a model or a built-in name, and a target or rocminfo, not both")
        name = (self.model.filename if self.model else self.builtin) or "unnamed"
        return Submission(
            name="".join(filter(str.isprintable, name))[:_MAX_NAME_LENGTH],
            choices=Choices.among(options),
            budget=self.budget(),
            uploads=uploads,
            weights=[(upload.filename or "", upload.file) for upload in self.weights],
            key=self.key or uuid.uuid4().hex,
        )


BudgetFields = create_model("BudgetFields", __base__=Fields, **_fields(BUDGET_OPTIONS))
JobForm = create_model(
    "JobForm",
    __base__=JobFields,
    __doc__="The options of `gfxtune tune`. Where that takes a path, this takes the file.",
    **_fields(OPTIONS),
)
