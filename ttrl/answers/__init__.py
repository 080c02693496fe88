"""What a reply commits to, and when two answers are the same."""

from ttrl.answers.choices import LETTERS
from ttrl.answers.equality import group_answers, same_answer
from ttrl.answers.extract import Kind, Reader, extract_answer

__all__ = ["LETTERS", "Kind", "Reader", "extract_answer", "group_answers", "same_answer"]
