//! Other allocators have no setting for huge pages.

pub fn prefer_huge() {}
