import pytest

from grounding.datasets.synthetic.relation_pairs import find_relation_pairs
from grounding.datasets.synthetic.templates import (
    NEGATED_RELATION_TEMPLATES,
    RELATION_TEMPLATES,
    fill_relation_template,
)
from helpers.datasets import IMAGE, LEFT_PERSON, RIGHT_PERSON, UMBRELLA, load_parser


def test_negated_template_targets_negatives_and_leaves_landmark_unboxed():
    pair = next(
        find_relation_pairs(
            {"person": [LEFT_PERSON, RIGHT_PERSON], "umbrella": [UMBRELLA]}, "person", "umbrella"
        )
    )
    example = fill_relation_template(IMAGE, pair, "the person", "without", is_negated=True)
    assert example.caption == "the person without an umbrella"
    assert [(label.boxes, label.distractors) for label in example.labels] == [
        ((RIGHT_PERSON,), (LEFT_PERSON,)),
        ((), ()),
    ]


@pytest.mark.parametrize(
    ("templates_by_link", "is_negated"), [(RELATION_TEMPLATES, False), (NEGATED_RELATION_TEMPLATES, True)]
)
@pytest.mark.slow
def test_templates_parse_to_their_relation_type(templates_by_link, is_negated):
    for link in templates_by_link.keys() - {"between"}:
        for template in templates_by_link[link]:
            landmark = (
                "umbrella" if template.endswith(" no") else "an umbrella" if link == "has" else "the boat"
            )
            (relation,) = load_parser().parse(f"the person {template} {landmark}").asked_relations
            assert (template, relation.link, relation.denied) == (template, link, is_negated)
