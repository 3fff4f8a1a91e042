"""The parts of `passes.token_attention`: matching the scores, their addends, rotary positions and the operands."""
