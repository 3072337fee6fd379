/* The emulated board has more. With these lengths, a larger image fails to link. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 64K
  RAM   : ORIGIN = 0x20000000, LENGTH = 32K
}
