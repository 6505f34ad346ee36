"""Reduces WordNet 3.0 to the tables in `grounding/language/data`. See docs/language.md.

python tools/build_lexicon.py /usr/share/wordnet
"""

import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from grounding.language.lexicon import write_table

# WordNet's lexicographer files of visible objects.
SUPERSENSES = {3: "top", 5: "animal", 6: "artifact", 8: "body", 13: "food", 15: "place", 17: "nature"}
SUPERSENSES |= {18: "person", 20: "plant", 27: "substance"}
# The synsets of the file "top" that are the root of a supersense with the same name.
ROOT_SYNSETS = ("person", "animal", "plant", "food", "artifact")
PARTS_OF_SPEECH = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
# Senses are named as in WordNet's tools: LEMMA.NUMBER.
TAGGED_SENSES = {
    "clothing": "clothing.1 footwear.2 jewelry.1 spectacles.1 helmet.1",
    "vehicle": "vehicle.1 public_transport.1",
    "instrument": "musical_instrument.1",
    "structure": "structure.1 way.6 facility.1",
    "container": "container.1",
    "male": "male.2",
    "female": "female.2",
    "adult": "man.1 woman.1",
    "child": "child.1 male_child.1 female_child.1 baby.1",
}
# HYPONYM:HYPERNYM pairs that hold in captions but not in WordNet: a mug is called a cup.
EXTRA_HYPERNYMS = """
    mug.4:cup.1 cap.1:hat.1 van.5:car.1 ship.1:boat.1 bus.1:vehicle.1 train.1:vehicle.1 kitten.1:cat.1
    lamb.1:sheep.1 calf.1:cow.1 bull.1:cow.1 foal.1:horse.1 chicken.2:bird.1 boot.1:shoe.1 doughnut.2:pastry.2
    monitor.4:screen.3 television.3:screen.3 food.2:food.1 teddy.1:doll.1 sweater.1:top.10
    shirt.1:top.10 tree.1:plant.2 stool.1:chair.1 dog.1:pet.1 cat.1:pet.1
"""
# Words whose first sense in WordNet is not the one that a caption means.
PRIMARY_SENSES = """
    hot_dog.2 hotdog.2 tv.2 television.3 plate.4 mug.4 monitor.4 van.5 chicken.2 tiger.2 toilet.2 sink.1
    bike.2 bike.1 female.2 male.2 turtle.2 diver.1 climber.4
    skirt.2 jersey.3 glove.2 glove.1 balloon.2 stroller.2 hose.3 belt.2 puck.2 hood.6 egg.2 crown.4
    pathway.2 target.4 ring.8 nail.2 nail.1 pin.9
    doughnut.2 banana.2 carrot.3 broccoli.2 cake.3 glass.2 bowl.3 toaster.2 microwave.2 book.2 screen.3
    pepper.4 speaker.2 printer.3 racket.4 fan.1 pool.1 bat.5 table.2 club.5 pitcher.2
    crane.4 crane.5 iron.4 trailer.3 wrench.3 saucer.2 top.10 kite.3 baseball.2 basketball.2 football.2
"""
SEX_PATTERN = re.compile(
    r"(?:\([^)]*\) )?(?:\w+ ){0,3}?(?:(woman|female|girl|wife)|(man|male|boy|husband))\b(?! or)"
)


@dataclass
class Synset:
    supersense: str | None
    """`None` for a synset that is not visual, and for a named person or place."""
    lemmas: list[str]
    parent_offsets: list[str]
    gloss: str


def read_rows(path: Path) -> list[str]:
    """Read a database file without its license header."""
    return [line for line in path.read_text().splitlines() if not line.startswith(" ")]


def read_synsets(directory: Path) -> dict[str, Synset]:
    """Return all noun synsets by their offsets."""
    synsets = {}
    for line in read_rows(directory / "data.noun"):
        data, gloss = line.split(" | ", 1)
        offset, file_number, _, lemma_count, *fields = data.split()
        lemmas = fields[: 2 * int(lemma_count, 16) : 2]
        supersense = None if "@i" in fields else SUPERSENSES.get(int(file_number))
        if supersense == "top":
            supersense = lemmas[0] if lemmas[0] in ROOT_SYNSETS else None
        synsets[offset] = Synset(supersense, lemmas, re.findall(r" @ (\d+) n", data), gloss)
    return synsets


def read_counts(directory: Path) -> Counter[tuple[str, str, int]]:
    """Return the frequency of each (lemma, part of speech, sense number) in WordNet's tagged corpus."""
    counts: Counter[tuple[str, str, int]] = Counter()
    for line in read_rows(directory / "cntlist.rev"):
        sense_key, sense_number, count = line.split()
        lemma, lexical_sense = sense_key.split("%")
        counts[lemma, PARTS_OF_SPEECH[lexical_sense[0]], int(sense_number)] += int(count)
    return counts


def read_index(directory: Path, part_of_speech: str) -> dict[str, list[str]]:
    """Return the synset offsets of each lemma."""
    rows = (line.split() for line in read_rows(directory / f"index.{part_of_speech}"))
    return {row[0]: row[-int(row[2]) :] for row in rows}


def select_visual_senses(
    lemma: str, offsets: list[str], counts: list[int], synsets: dict[str, Synset]
) -> list[str]:
    """Return the senses that a caption may mean, without slang: a "cow" is no person, and a "bus" no car."""
    senses = [
        (offset, count) for offset, count in zip(offsets, counts, strict=True) if synsets[offset].supersense
    ]
    if any(synsets[offset].supersense != "person" for offset, _ in senses):
        max_count, is_agent_noun = max(count for _, count in senses), lemma.endswith(("er", "or"))
        senses = [
            (offset, count)
            for offset, count in senses
            if synsets[offset].supersense != "person"
            or 3 * count > max_count
            or (max_count == 0 and (offset == offsets[0] or is_agent_noun))
        ]
    if not senses:
        return []
    selected, primary_count = [senses[0][0]], senses[0][1]
    for offset, count in senses[1:]:
        synset = synsets[offset]
        is_new_supersense = synset.supersense not in (
            "animal",
            *(synsets[other].supersense for other in selected),
        )
        if 5 * count > primary_count or (is_new_supersense and synset.lemmas[0] == lemma) or "_" in lemma:
            selected.append(offset)
    # An "apple" is the fruit, not the tree.
    is_food = any(synsets[offset].supersense == "food" for offset in selected)
    return [offset for offset in selected if not (is_food and synsets[offset].supersense == "plant")]


def main(directory: Path) -> None:
    synsets, counts = read_synsets(directory), read_counts(directory)
    indexes = {name: read_index(directory, name) for name in ("noun", "verb", "adj", "adv")}

    def get_offset(sense_name: str) -> str:
        lemma, number = sense_name.split(".")
        return indexes["noun"][lemma][int(number) - 1]

    for pair in EXTRA_HYPERNYMS.split():
        child, parent = map(get_offset, pair.split(":"))
        synsets[child].parent_offsets.append(parent)
    tags = defaultdict(list)
    for tag, sense_names in TAGGED_SENSES.items():
        for sense_name in sense_names.split():
            tags[get_offset(sense_name)].append(tag)
    for offset, synset in synsets.items():
        if synset.supersense == "person" and (match := SEX_PATTERN.match(synset.gloss)):
            tags[offset].append("female" if match[1] else "male")
    primary_offsets = defaultdict(list)
    for sense_name in PRIMARY_SENSES.split():
        primary_offsets[sense_name.split(".")[0]].append(get_offset(sense_name))
    visual_offsets = [offset for offset, synset in synsets.items() if synset.supersense]
    sense_ids = {offset: sense_id for sense_id, offset in enumerate(visual_offsets)}

    word_rows = []
    for lemma in sorted({lemma for index in indexes.values() for lemma in index}):
        if not re.fullmatch(r"[a-z]+(?:[-_'][a-z]+){0,2}", lemma):
            continue
        offsets = indexes["noun"].get(lemma, [])
        noun_counts = [counts[lemma, "noun", number] for number in range(1, len(offsets) + 1)]
        senses = select_visual_senses(lemma, offsets, noun_counts, synsets)
        senses = list(dict.fromkeys([*primary_offsets.get(lemma, []), *senses]))
        is_common_noun = any(lemma in synsets[offset].lemmas for offset in offsets)
        if "_" in lemma and not (senses and is_common_noun):
            continue
        frequencies = [
            str(1 + sum(counts[lemma, part_of_speech, number] for number in range(1, len(index[lemma]) + 1)))
            if lemma in index and (part_of_speech != "noun" or is_common_noun or senses)
            else ""
            for part_of_speech, index in indexes.items()
        ]
        visual_count = sum(
            count for offset, count in zip(offsets, noun_counts, strict=True) if offset in senses
        )
        is_concrete = lemma in primary_offsets or bool(
            senses and (offsets[0] == senses[0] or 2 * visual_count >= sum(noun_counts))
        )
        if not is_concrete:  # A "party" is rarely a person.
            senses = [offset for offset in senses if synsets[offset].supersense != "person"]
        if any(frequencies):
            id_list = " ".join(str(sense_ids[offset]) for offset in senses)
            word_rows.append(
                "\t".join([lemma.replace("_", " "), *frequencies, "1" if is_concrete else "", id_list])
            )
    write_table("words", word_rows)

    sense_rows = []
    for offset in visual_offsets:
        synset = synsets[offset]
        parent_ids = " ".join(
            str(sense_ids[parent]) for parent in synset.parent_offsets if parent in sense_ids
        )
        sense_rows.append("\t".join([synset.supersense or "", parent_ids, " ".join(tags[offset])]))
    write_table("senses", sense_rows)
    for part_of_speech in ("noun", "verb"):
        rows = (line.split() for line in read_rows(directory / f"{part_of_speech}.exc"))
        write_table(f"{part_of_speech}_forms", ["\t".join(row) for row in rows if row[0].isalpha()])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
