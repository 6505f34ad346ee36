import pytest

from grounding.language.lexicon import (
    category,
    common_nouns,
    compound,
    may_coincide,
    singular,
)

SINGULARS = """
    dogs:dog women:woman ladies:lady benches:bench ties:tie leaves:leaf cookies:cookie tomatoes:tomato
    abdomen:abdomen people:person children:child feet:foot geese:goose knives:knife shelves:shelf buses:bus
    bus:bus lens:lens gas:gas canvas:canvas cactus:cactus cacti:cactus mice:mouse shoes:shoe skis:ski
    horses:horse vases:vase boxes:box policemen:policeman sheep:sheep t-shirts:t-shirt hoodies:hoodie
    jeans:jeans glasses:glasses scissors:scissors dresses:dress men:man teeth:tooth arms:arm tvs:tv
    pokemons:pokemon ramen:ramen gloves:glove
"""


COMPATIBLE_PAIRS = """
person/child, animal/dog, man/skier, sofa/couch, red cup/cup, vehicle/car, dog/zorblat, Dogs/puppy,
cat/kitten, cup/mug, bat/baseball bat, sports ball/soccer ball, tv/television, phone/cell_phone, food/pizza,
table/dining table, potted plant/plant, woman/girl, person/people, mouse/computer mouse, vehicle/bus,
fruit/orange, wine glass/glass, traffic light/light, remote/remote control, airplane/jet,
hat/cap, thing/dog, bird/duck"""


EXCLUSIVE_PAIRS = """
horse/cow, horse/donkey, fork/spoon, man/woman, car/bus, cat/dog, dog/hot dog, bear/teddy bear,
boy/girl, mother/father, man/baby, person/dog, man/cow, person/cat, car/truck, cup/bowl, skis/snowboard,
apple/orange, laptop/keyboard, chair/couch, bicycle/motorcycle, brown horse/brown cow, lady/guy"""


@pytest.mark.parametrize(
    ("noun", "expected"),
    [pair.split(":") for pair in SINGULARS.split()]
    + [("wine glasses", "wine glass"), ("hot dogs", "hot dog"), ("dark glasses", "dark glasses"), ("", "")],
)
def test_singular_returns_lemma(noun, expected):
    assert singular(noun) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hot dog", "other"),
        ("hot dogs", "other"),
        ("cell phone", "other"),
        ("teddy bear", "other"),
        ("polar bear", "animals"),
        ("fire truck", "vehicles"),
        ("tank top", "clothing"),
        ("police officer", "people"),
    ],
)
def test_compound_noun_has_its_category(name, expected):
    assert compound(name.split())
    assert category(name) == expected


@pytest.mark.parametrize("name", ["big dog", "cup handle", "red cup", "dog"])
def test_compound_rejects_other_word_sequences(name):
    assert compound(name.split()) is None


@pytest.mark.parametrize(
    ("pair", "expected"),
    [(pair.strip(), True) for pair in COMPATIBLE_PAIRS.split(",")]
    + [(pair.strip(), False) for pair in EXCLUSIVE_PAIRS.split(",")],
)
def test_may_coincide_separates_exclusive_names_symmetrically(pair, expected):
    a, b = pair.split("/")
    assert may_coincide(a, b) == may_coincide(b, a) == expected


def test_common_nouns_are_singular_concrete_and_varied():
    nouns = common_nouns()
    assert 1400 <= len(set(nouns)) == len(nouns) <= 1600
    assert all(noun == singular(noun).lower() and category(noun) for noun in nouns)
    assert {"donkey", "van", "pizza", "stool", "wrench", "saucer", "racket", "printer", "scarf"} <= set(nouns)
