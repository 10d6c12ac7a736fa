//! The rules that every HTTP adapter shares.
