"""The algorithm, with no engine in it: candidates, lookup, trees and the budget."""
