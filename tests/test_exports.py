"""The names that `grounding` exports."""

import inspect
from functools import cached_property
from typing import TypeAliasType, get_args, get_origin, get_type_hints

import pytest

import grounding


@pytest.fixture(scope="module")
def exports():
    return {name: getattr(grounding, name) for name in grounding.__all__}


def iter_public_annotations(cls, namespace):
    """Yield the annotations of the fields, methods and properties of `cls`."""
    yield from get_type_hints(cls, localns=namespace).values()
    for name, member in vars(cls).items():
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, cached_property):
            member = member.func
        if inspect.isroutine(member) and not name.startswith("_"):
            yield from get_type_hints(inspect.unwrap(member), localns=namespace).values()


def iter_nested_types(annotation):
    if isinstance(annotation, list):  # A callable's parameters.
        children = annotation
    elif isinstance(annotation, TypeAliasType):
        yield annotation
        children = ()  # Its value may name types that only a type checker imports.
    else:
        if isinstance(origin := get_origin(annotation) or annotation, type):
            yield origin
        children = get_args(annotation)
    for child in children:
        yield from iter_nested_types(child)


def test_every_name_in_all_imports(exports):
    namespace = {}
    exec("from grounding import *", namespace)
    assert namespace.keys() - {"__builtins__"} == exports.keys()
    assert exports.keys() <= set(dir(grounding))


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="'Missing'"):
        _ = grounding.Missing


@pytest.mark.parametrize(
    ("class_name", "known_names"),
    [("Grounder", {"Request", "Result", "TaughtWord"}), ("Result", {"Claim", "Figure", "Phrase"})],
)
def test_project_types_in_public_signatures_are_exported(exports, class_name, known_names):
    project_types = {
        nested.__name__: nested
        for annotation in iter_public_annotations(exports[class_name], exports)
        for nested in iter_nested_types(annotation)
        if nested.__module__.partition(".")[0] == "grounding"
    }
    assert known_names <= project_types.keys()
    assert project_types == {name: exports.get(name) for name in project_types}
