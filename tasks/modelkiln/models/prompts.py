"""Holds the prompts that calibration and `verify` draw with, where the user gives none."""

FOR_CALIBRATION = (
    "a portrait of an old fisherman in a yellow raincoat, overcast light, 85mm photograph",
    "a red fox running through deep snow",
    "a crowded night market in the rain, neon signs reflected in puddles, people with umbrellas, steaming food stalls",
    "an apple",
    "a watercolour of a village on a hillside, loose brush strokes on white paper",
    'a shop window with a painted sign that reads "Fresh Bread Daily"',
    "an anime girl with silver hair on a rooftop at sunset, cel shading, vivid colours",
    "a black cat in a dark room, lit only by one candle",
    "a white sneaker on a plain white background, studio product photograph",
    "an aerial view of a desert canyon at noon",
    "a cutaway diagram of a steam engine, with labels, fine ink lines",
    "a macro photograph of a dragonfly covered in dew",
    "a vast spaceship above a ringed planet, concept art, dramatic lighting, intricate detail",
    "three children playing football on a beach while a dog chases the ball, the camera following them from the side "
    "as waves break behind them and gulls rise from the wet sand, late afternoon, warm backlight, shallow depth of "
    "field, long shadows, the grain of old film",
    "a flat geometric pattern in orange and teal",
    "an oil painting of a medieval banquet, heavy shadows, gold and crimson",
)
FOR_VERIFYING = "a lighthouse on a rocky coast at dawn, with a small sailing boat in the foreground"
