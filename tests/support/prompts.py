"""Model-written prompts in the styles that people use, and the odd text that gets pasted in with them."""

SUBJECTS = [
    "a photograph of an astronaut riding a horse",
    "Portrait of an Elderly Fisherman, weathered skin",
    "isometric cutaway of a submarine's galley",
    "1girl, solo, long_hair, looking_at_viewer",
    "a 1967 Ford Mustang GT500 on Route 66",
    "brutalist library at 6:45am",
    'a neon sign that says "OPEN 24/7"',
    "crème brûlée on a café table",
    "Mt. Fuji (富士山) in spring",
    "macro shot of a bee 🐝",
    "they're dancing; she'd rather read",
    "logo for R&D dept., flat, #FF5733",
]

STYLES = [
    "{}",
    "{}, 35mm, f/1.8, ISO 400, 1/250s",
    "({}:1.2), (masterpiece:1.35), [blurry:0.5]",
    "((({}))), best quality, 8k, UHD",
    "{} --ar 16:9 --v 5.2 --no text",
    "{} <lora:add_detail:0.75> BREAK soft light",
    "{}\nStyle: oil on canvas\r\nMood:\tcalm\n",
    "'{}' in the style of an 80's poster",
    "“{}” — it’s a classic…",
    "WOW!!! {}!",
    "  {} ,  trending on artstation ,, ",
    "{}, (sharp focus)++, (grain)--",
    "{} | watercolor | ink::2",
    "{}. 1920x1080, 100% real, $5,000,000 budget......",
    "{}，超高清，电影感",
    "✨{}✨ ❤️🔥",
]

NUMBERS = [
    *("0", "007", "3.14159", "1000000", "10000000000", "1,000,000.00", "-40°C", "4k8k16k", "2024-02-29"),
    *("1e-5", "½ cup", "x² + y³", "Ⅷ ⅸ", "①②③", "٣٤٥ ४२ ๑๒", "１２３", "R2-D2 & C-3PO", "+1 (555) 010-0199"),
]

QUOTES = [
    *("'red'", "'s", "''s", "'''", "80's", "IT'S", "rock'n'roll", "y'all'd've", "dogs' bowls", "o'clock"),
    *("'tis 'twas", "'dark' 'moody' 'studio'", "!'s", "5'11\"", "l'été", "‘curly’", "«guillemets»"),
    *("„unten“", "`code`", "we'll, I'm, you've", "('single')", "a 'llama", "'re're"),
]

PUNCTUATION = [
    *("!", "!!", "a!b", "?!", "! !", "....", ".......", "-----------", "_____", "*** ***", "=====>", ":-)"),
    *(r"\(escaped\)", "{a|b|c}", "[cat:dog:0.4]", "__wildcard__", "&amp; &lt;", "C:\\art\\new.png", "</w>"),
    *("a</w>b", "▁", "a▁b ▁▁c", "wwwwwww", "hahahahaha", "™ © ®", "€9 £8 ¥7", "¯\\_(ツ)_/¯", "→ ★ ∞"),
]

SPACES = [
    *("", " ", "   ", "\n", "\r\n", "\t", "a\n\nb", "a\rb", "a\u00a0b", "a\u3000b", "a\u2003\u2009b"),
    *("a\u200bb", "\ufeffa cat", "a\u2028b\u2029c", "a\x0bb\x0cc", "a\x85b", "a\x1cb\x1fc", "soft\u00adly"),
    *("a\0b", "\0", "end\0", "a\x7fb", "a \x1b[0m", "\u202eleft", "a\u180eb", "\ufffd", "\U0010ffff"),
]

SCRIPTS = [
    *("一只可爱的猫坐在窗台上", "夕焼けの東京タワー、アニメ風", "ｶﾞﾝﾀﾞﾑ ＡＢＣ", "한복을 입은 소녀"),
    *("Кот в КОСМОСЕ", "ΟΔΥΣΣΕΥΣ στη θάλασσα", "قِطَّة في الصحراء", "חָתוּל על הגג", "पहाड़ों में सूर्योदय"),
    *("แมวน้ำสีขาว", "ஒரு பூனை", "İstanbul'da ılık", "Straße GROẞ", "Phở Hà Nội", "Łódź żółć", "ᲗᲑᲘᲚᲘᲡᲘ"),
    *("ሰላም", "ǅ ǆ", "ﬁne ﬂowers", "𝓯𝓪𝓷𝓬𝔂 𝐛𝐨𝐥𝐝", "𠮷野家", "10 \u212b 5 \u2126", "㍿ ㎏ ﷺ", "\uf900\u0958"),
]

COMBINING_MARKS = [
    *("cafe\u0301", "E\u0301COLE", "Vie\u0323\u0302t", "Vie\u0302\u0323t", "\u0301alone", "a \u0301"),
    *("\u1112\u1161\u11ab\u1100\u1173\u11af", "か\u3099", "z\u0351\u0316a\u0334\u0301\u0327lgo", "ª\u0301"),
    *("=\u0338", "\u00e9\u0323", "\u0cc6\u0cc2\u0cd5", "\u0344", "\t\u0301", "\u0600ª\u0301"),
]

EMOJI = ["😀", "🐱🐶🐭", "👩‍👩‍👧‍👦", "👍🏽", "🇯🇵🇧🇷", "1️⃣", "❤️‍🔥", "a😀b", "🏳️‍🌈 flag", "‼️", "🫨"]

SPECIAL_TOKENS = [
    *("<|endoftext|>", "a <|endoftext|>", "a<|endoftext|>b", "<|startoftext|> a <|endoftext|> "),
    *("<|endoftext", "<|ENDOFTEXT|>", "<|StartOfText|>x", "(<|ENDOFTEXT|>)", "<|ENDOFTEXT|>'s"),
    *("<|endoftext|><|endoftext|>", "<|endoftext|>\u0338", "</s>", "a </s> b", "a</s>b", "<pad><pad>"),
    *("<unk>", "猫<unk>猫", "＜unk＞猫", "<extra_id_0>", "a <extra_id_1> b<extra_id_10>", "<extra_id_100>"),
    *("<EXTRA_ID_0>", "</S>", "＜/s＞"),
]

# For tokenizers that were given the tokens; for the others they are ordinary text.
ADDED_TOKENS = [
    *("<cat-toy>", "a <cat-toy> on a beach", "a<cat-toy>b", "<CAT-TOY>", "<cat-toy>_1 <cat-toy>_12"),
    *("(<cat-toy>:1.3)", "<cat-toy", "easynegative, EasyNegative", "sks dog", "tasks", "_sks sks, ésks"),
    *("my style", "my \n style", "<Exact> <exact>", "a  <left>  b", "a  <right>  b", "<right> \t <left>"),
    *("sks", "<画风>猫", "<cafe\u0301> <café>", "xoxoxox", "<cat-toy><|endoftext|><cat-toy></s>"),
]

TOO_LONG = [
    *("cat " * count for count in (74, 75, 76, 510, 511, 512)),
    "cat " * 74 + "antidisestablishmentarianism",
    "cat " * 74 + "🫨",
    ", ".join(SUBJECTS * 20),
    " " * 5000 + "late",
    "a" * 5001,
    "-" * 1501,
    "猫" * 3000 + " cat",
    "9" * 700,
    "<|endoftext|></s>" * 600,
]

PROMPTS = [
    *(style.format(subject) for subject in SUBJECTS for style in STYLES),
    *NUMBERS,
    *QUOTES,
    *PUNCTUATION,
    *SPACES,
    *SCRIPTS,
    *COMBINING_MARKS,
    *EMOJI,
    *SPECIAL_TOKENS,
    *ADDED_TOKENS,
    *TOO_LONG,
]
