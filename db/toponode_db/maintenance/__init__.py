"""Operations on the whole database: opening, migration, backup, restore and transfer."""
