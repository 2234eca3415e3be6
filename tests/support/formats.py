"""Numbers, and the text that both the commands and the dashboard must show for them."""

DURATIONS = {
    0: "0 s",
    0.004: "0.004 s",
    2.346: "2.35 s",
    9.999: "10 s",
    12.34: "12.3 s",
    30: "30 s",
    59.97: "1 min",
    90: "1 min 30 s",
    119.7: "2 min",
    131: "2 min 11 s",
    3599.4: "59 min 59 s",
    3599.7: "1 h",
    7190: "2 h",
    7920: "2 h 12 min",
    360_000: "100 h",
}
PERCENTAGES = {0: "0.0%", 0.0004: "<0.1%", 0.118: "11.8%", 0.9996: ">99.9%", 1: "100.0%"}
