from .pairs import refusal as refusal
