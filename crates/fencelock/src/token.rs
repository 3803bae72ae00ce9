//! Fencing tokens.

use std::fmt;

/// A fencing token. A name's tokens rise strictly from grant to grant, with gaps.
///
/// On Redis and SQL they stay below 2^53, so JSON and Lua carry them exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub(crate) u64);

impl Token {
    /// The first number that a double no longer tells from its successor.
    pub(crate) const LIMIT: u64 = 1 << 53;

    /// The token as a number.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        token.0
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
