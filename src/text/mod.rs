//! Text as sites write it and as people read it.

pub mod hostlist;
pub mod lines;
pub(crate) mod words;
