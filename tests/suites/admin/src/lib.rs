//! Tests of the admin router and its page.
