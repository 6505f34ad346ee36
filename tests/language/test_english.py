import pytest

from grounding.language.english import is_english


@pytest.mark.parametrize(
    "caption",
    [
        *("dog", "didgeridoo", "a piñata", "café", "cup, spoon . plate", "left guy", "2nd from rt", "42"),
        *("Nina on a swing", "a sous chef in a kitchen", "a yin yang symbol", "a man in an El Rojo cap"),
        *("Nina", "shiba inu", "foie gras", "arroz con pollo", "a dia de los muertos mask", "girafe on rt"),
        *("chili con carne", "café au lait", "los angeles skyline", "a die", "pico de gallo", "el camino"),
        *(
            "a dog 🐕🐕🐕🐕",
            "a sign that says 欢迎光临",
            "a poster with the words una mujer",
            "van, auto, chat",
        ),
    ],
)
def test_is_english_accepts_english_with_loanwords(caption):
    assert is_english(caption)


@pytest.mark.parametrize(
    "caption",
    [
        *("一只狗在草地上", "собака на траве", "كلب", "🐕🎾", "un perro", "ein Hund"),
        *("el gato", "un chien", "o cachorro na grama", "de vrouw op de fiets", "perro, gato, caballo"),
        *("Un hombre con un sombrero rojo", "une femme dans la rue", "le chat est sur la table"),
        *("Ein Mann mit einem roten Hut", "die Katze auf dem Tisch", "un uomo con il cappello"),
    ],
)
def test_is_english_rejects_other_languages(caption):
    assert not is_english(caption)
