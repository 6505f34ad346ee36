"""The closed word classes that the parser's rules share."""


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = make_word_set("a an the")
COORDINATORS = make_word_set(", ; and or & / plus")
SUBORDINATORS = make_word_set("while whilst as when because if although though whereas so then that where")
BE_FORMS = make_word_set("am is are was were be been being 're 'm 's")

# Locations in the image: "the far left", "top right corner", "the background".
SIDES = make_word_set("left right")
UNAMBIGUOUS_LOCATIONS = SIDES | make_word_set("middle background foreground forefront")
# The added words also name objects ("a red top", "a shopping center"), so they need a preposition.
LOCATIONS = UNAMBIGUOUS_LOCATIONS | make_word_set(
    "center centre front back rear top bottom corner side edge distance"
)
LOCATION_WORDS = LOCATIONS | make_word_set(
    "far very upper lower extreme most hand left-hand right-hand half whole"
)
LOCATION_PREPOSITIONS = make_word_set("on in at to from toward towards near into")
# "the left of the frame" is a location.
FRAME_NOUNS = make_word_set("picture photo photograph image pic frame screen shot scene")

# "a picture of a dog" refers to the dog.
IMAGE_NOUNS = make_word_set(
    "picture pictures photo photos photograph image pic shot view closeup close-up snapshot"
)
CAPTURE_WORDS = make_word_set("take takes taking took snaps snapping is 's for")
# "looks at the camera" refers to the camera that captured the image.
CAMERA_DIRECTION_WORDS = make_word_set("at for to toward towards into from off of face faces facing faced")

MALE_PRONOUNS = make_word_set("he him his himself")
FEMALE_PRONOUNS = make_word_set("she her hers herself")
PLURAL_PRONOUNS = make_word_set("they them their themselves")
NEUTER_PRONOUNS = make_word_set("it its itself")
PERSONAL_PRONOUNS = MALE_PRONOUNS | FEMALE_PRONOUNS | PLURAL_PRONOUNS | NEUTER_PRONOUNS
POSSESSIVE_PRONOUNS = make_word_set("his her their its")
RELATIVE_PRONOUNS = make_word_set("who whom which that")
MALE_NOUNS = make_word_set("man boy guy gentleman male father dad groom son")
FEMALE_NOUNS = make_word_set("woman girl lady female mother mom bride daughter")
# Flickr30k Entities annotates these as phrases, but their function is only syntactic.
FILLERS = RELATIVE_PRONOUNS | make_word_set("there where")

NEVER_VISUAL = (
    PERSONAL_PRONOUNS
    | FILLERS
    | make_word_set("what i me you we us fun air trick tricks direction directions distance")
)
# The chunker's `notvisual` prediction is accepted only for these, so an unknown noun is always visual.
MAYBE_NOT_VISUAL = (
    NEVER_VISUAL
    | LOCATIONS
    | IMAGE_NOUNS
    | make_word_set("other others another both this these those jump jumps sides")
)

# In "a group of people", the head noun follows "of".
QUANTIFIERS = make_word_set("""
    group groups pair pairs couple bunch lot lots number set series variety assortment kind kinds type types
    sort one two three four five six some several many most all both each few dozens hundreds
""")
ORDINALS = make_word_set("first second third fourth 2nd 3rd last closest nearest farthest furthest")
NOUN_LIKE_VERBS = make_word_set(
    "smiles laughs waves points jumps runs walks stands looks watches drinks dances"
)
WEAR_VERBS = make_word_set("wear wears wearing")
# A later "on the left" does not attach to an object that is worn or carried.
POSSESSION_WORDS = make_word_set("in with without wearing wears holding holds carrying carries has have")

NEGATIONS = make_word_set("not n't never cannot isnt arent doesnt dont hasnt")
# The pipeline's input for words that are rare in its training captions.
TOKEN_SUBSTITUTIONS = {
    "without": "with",
    "nor": "or",
    "neither": "both",
    "furthest": "farthest",
    **dict.fromkeys(("n't", "isnt", "arent", "doesnt", "dont", "hasnt"), "not"),
}

DETERMINERS = (
    ARTICLES | POSSESSIVE_PRONOUNS | make_word_set("this that these those my your our some another no")
)
PRONOUNS = PERSONAL_PRONOUNS | make_word_set("""
    i me you we us one someone somebody something anyone anybody anything nobody nothing everyone everybody
    everything other others who whom whose which what
""")
PREPOSITIONS = make_word_set("""
    of in on at to by for from with without near next behind under over above below beneath underneath beside
    between inside into onto atop against along across around through toward towards among upon within like
""")
FUNCTION_WORDS = (
    DETERMINERS
    | PRONOUNS
    | PREPOSITIONS
    | SUBORDINATORS
    | BE_FORMS
    | NEGATIONS
    | make_word_set("and or but nor neither has have had do does there here how why than")
)
FILLER_ADVERBS = make_word_set("down up right just directly together back out high alone")

DISTANCE_WORDS = make_word_set("closest nearest farthest furthest closer nearer farther further")
# Words of position, order and size that select one instance of a class.
SELECTORS = (
    ORDINALS
    | DISTANCE_WORDS
    | (LOCATIONS - {"side", "edge", "distance"})
    | make_word_set("""
        leftmost rightmost topmost bottommost uppermost frontmost rearmost left-most right-most left-hand
        right-hand top-left top-right bottom-left bottom-right upper lower lowest higher highest central far
        near fifth sixth seventh eighth ninth tenth 1st 4th 5th 6th bigger biggest larger largest smaller
        smallest taller tallest shorter shortest longer longest wider widest tiniest littlest
    """)
)
INVARIANT_PLURALS = make_word_set("""
    sheep fish deer moose bison buffalo elk salmon trout shrimp aircraft cattle police broccoli fruit
""")
# Parts of objects, in addition to the body parts that WordNet lists.
PART_NOUNS = make_word_set("""
    handle handlebar wheel tire tyre door window windshield windscreen roof hood bumper headlight taillight
    mirror seat armrest backrest headboard lid spout rim knob screen blade wing tail engine propeller sail
    mast pedal sleeve collar pocket strap zipper brim stem petal branch trunk chimney drawer crust paw hoof
    mane beak snout muzzle tusk horn antler fin whisker fur feather
""")
