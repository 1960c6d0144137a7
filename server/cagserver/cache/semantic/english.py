"""Closed classes of English words."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _senses(text: str) -> list[frozenset[str]]:
    return [_words(sense) for sense in text.split("|")]


ARTICLES = _words("a an the my our your his her their its this that these those some any")
COORDINATORS = _words("and or vs versus")
NEGATIONS = _words("not no never without none nothing nobody neither nor non unable except")
# Small words that change the answer when nothing else differs: "by" for "to", "was" for "is".
PIVOTS = _words("must from for by as with about or because until since")
TENSES = _senses("was were did had been | will")

FUNCTION_WORDS = (
    ARTICLES
    | NEGATIONS
    | _words("""
    i me mine myself we us ours you yours he him she it they them one someone somebody anyone
    something anything there here am is are was were be been being do does did done doing have
    has had having can could may might must shall should will would what which who whom whose
    when where why how much many and or but so if whether because as than then though although
    while since until between of to in on at by for from with about into onto via through
    during per regarding
    also just really very too still yet already even ever actually exactly currently vs versus
    """)
)

# They shape a request and leave its subject alone.
LIGHT_WORDS = _words("""
    able allow allowed okay ok permitted possible possibly need want wish like try trying
    know tell explain describe define definition mean meaning understand wonder curious
    help advise assist please kindly way method procedure process step instruction
    get got gotten go going make made take give given let thing kind sort
    information info detail question reason amount number type seem supposed think
    """)

# Words that other languages in Latin script seldom or never use.
ENGLISH_MARKS = _words("""
    the what how why when where which who my your you it this that there can could should would
    does did have with from and not are about to of for at on
    """)

# The commonest words of those languages, less the ones that English has too.
FOREIGN_MARKS = _words("""
    der das ist ich wie und nicht ein eine einen mein meine meinen kann wo wann welche für mit zu
    le les est je une des du pour que qui quel quelle mon mes où dans avec pas
    el los las una para por cómo como qué cuál cuándo dónde puedo mi del es
    il di che sono posso della uma não meu minha qual
    het een ik hoe mijn wat niet voor jag hur och jeg hvordan jak nie się czy nasıl bir saya apa
    """)

# Two spellings of one quantity share a key. "One" is also a pronoun, so it stays a word.
NUMBERS = (
    dict(
        zip(
            """two three four five six seven eight nine ten eleven twelve thirteen
            fourteen fifteen sixteen seventeen eighteen nineteen""".split(),  # noqa: SIM905
            map(str, range(2, 20)),
            strict=True,
        )
    )
    | {"zero": "0", "twenty": "20", "thirty": "30", "forty": "40", "fifty": "50", "sixty": "60"}
    | {"seventy": "70", "eighty": "80", "ninety": "90", "hundred": "100", "thousand": "1000"}
    | {"million": "1000000", "billion": "1000000000", "dozen": "12", "half": "1/2"}
    | {"1": "one", "$": "dollar", "€": "euro", "£": "pound", "%": "percent"}
)

# In each group, a word of one sense cannot stand for a word of another.
CONTRASTS = [
    _senses(group)
    for group in (
        "before prior earlier early | after later late | during",
        "more most higher highest above over maximum max upper increase raise"
        " | less least fewer lower lowest below under minimum min decrease reduce",
        "bigger larger largest biggest | smaller smallest",
        "longer longest | shorter shortest",
        "best better good | worst worse bad",
        "advantage benefit pros | disadvantage drawback cons limitation",
        "first 1st | second 2nd | third 3rd | fourth 4th | fifth 5th | last final",
        "next upcoming | previous last | current",
        "today tonight | tomorrow | yesterday",
        "morning | afternoon | evening | night",
        "second | minute | hour hourly | day daily | week weekly | month monthly"
        " | quarter quarterly | year yearly annual annually",
        "monday | tuesday | wednesday | thursday | friday | saturday | sunday | weekend | weekday",
        "january | february | march | april | june | july | august | september | october"
        " | november | december",
        "north | south | east | west",
        "left | right",
        "on | off",
        "in | out",
        "up | down",
        "inside internal domestic | outside external international abroad",
        "start begin open | stop end close finish",
        "add create | remove delete | change edit update",
        "enable | disable",
        "import | export",
        "upload | download",
        "upgrade | downgrade",
        "include | exclude",
        "login | logout",
        "send sent outgoing | receive incoming",
        "buy bought | sell sold",
        "lend | borrow",
        "give grant | get",
        "deposit | withdraw withdrawal",
        "credit | debit",
        "accept approve allow | reject decline deny refuse forbid prohibit",
        "required mandatory must | optional may",
        "new | old",
        "public | private",
        "gross | net",
        "all every always | some sometimes",
        "man men male boy | woman women female girl",
        "father dad paternity | mother mom mum maternity",
        "husband | wife",
        "he him his | she her",
    )
]
NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "dis", "de", "non", "anti", "mis", "re", "pre")

# What a question asks for. The first pattern that fits at a place wins.
ASKS = re.compile(
    r"\b(?:(?P<duration>how (?:long|soon|fast|quickly|much time|much longer))"
    r"|(?P<frequency>how (?:often|frequently))"
    r"|(?P<quantity>how (?:much|many|old|big|far|large))"
    r"|(?P<cause>why|how come|reasons?|the (?:need|point|purpose)|what (?:\w+ ){0,3}caus\w+)"
    r"|(?P<manner>how|ways?|steps|procedure|process|what (?:\w+ ){1,4}do(?! \w))"
    r"|(?P<time>when(?= (?:is|are|was|were|do|does|did|will|can|should|shall|would|must|to)\b)"
    r"|what (?:time|date|year|day))"
    r"|(?P<place>where)"
    r"|(?P<advice>^should)"
    r"|(?P<person>who|whom|whose))\b"
)

# Applied in order.
PLAIN_FORMS = [
    (re.compile(pattern, re.IGNORECASE), full)
    for pattern, full in (
        (r"\b(?:can ?'?t|ca n't|cannot)\b", "can not"),
        (r"\bwo ?n'?t\b", "will not"),
        (r"\b(do|does|did|is|are|was|were|has|have|had|could|should|would) ?n'?t\b", r"\1 not"),
        (r"\b(what|how|where|who|when|why|there|that)(?: ?')?s\b", r"\1 is"),
        (r"\b(it|he|she) ?'s\b", r"\1 is"),
        (r"\b(I) ?'m\b", r"\1 am"),
        (r"\b(I|you|we|they) ?'ve\b", r"\1 have"),
        (r"\b(you|we|they) ?'re\b", r"\1 are"),
        (r"\b(I|you|we|they|it) ?'ll\b", r"\1 will"),
        (r"\b(I|you|we|they) ?'d\b", r"\1 would"),
        (r"(?<=[a-z]{2}) & (?=[a-z]+ )", " and "),
        (r"\bI (?:do not know|am not sure) (?=how|wh)", ""),
    )
]

_OPENINGS = (
    r"(?:hi|hello|hey|greetings|good (?:morning|afternoon|evening|day))"
    r"(?: (?:there|team|all|everyone|folks|guys))?(?: ?[,.!:;-]| (?=how|wh|can|i ))",
    r"(?:i )?hope [\w ]{0,25}(?:well|good|fine|day)[,.!]",
    r"(?:sorry|apologies)(?: (?:to|for) (?:bother|troubl|disturb|ask)\w*(?: you)?)?[,.!]",
    r"excuse me[,.!]",
    r"(?:(?:this|it) (?:is|may be|might be) |i have |just )?(?:an? |one )?"
    r"(?:(?:quick|silly|dumb|stupid|simple|basic) )?question(?:[,.!:]| -)",
    r"(?:um+|so|but|ok|okay|well),? ",
    r"(?:please|kindly),? ",
    r"(?:(?:can|could|would|will) (?:you|someone|anyone) (?:please |kindly |mind )?)?"
    r"(?:tell(?:ing)? me|let(?:ting)? me know|remind me|explain(?:ing)?(?: to me)?|show me),? "
    r"(?=how|wh|if)",
    r"(?:(?:do you|does anyone) (?:happen to )?know|any idea),? (?=how|wh|if)",
    r"i would (?:really )?(?:appreciate it|be grateful) if you could ",
    r"i (?:(?:was|am) (?:just )?(?:wondering|curious)|(?:would like|want|wanted|need) to"
    r" (?:know|ask)),? ",
)
OPENING = re.compile(rf"^(?:(?:{'|'.join(_OPENINGS)}) *)+", re.IGNORECASE)
CLOSING = re.compile(
    r"(?:^|(?<=[.?!])|,) ?(?:(?:many )?(?:thanks|thank you|thx|cheers)"
    r"(?: (?:so much|very much|a lot|in advance|for (?:your|the|any) (?:help|time)))*"
    r"|(?:much appreciated|(?:i (?:would )?)?appreciate (?:it|(?:your|the|any) help))"
    r"|please)[ .?!]*$",
    re.IGNORECASE,
)
