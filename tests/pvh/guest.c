/*
 * Takes lines of "COMMAND ADDRESS COUNT SEED", in hex, on the serial port, and answers "=RESULT".
 * tests/e2e/microvm.py has the other side.
 */
#include <stdint.h>

#define SERIAL_DATA 0x3f8
#define SERIAL_STATUS 0x3fd
#define HAS_DATA 0x01
#define IDLE_SPINS 20000
#define WORDS_PER_PAGE 512

enum command {
	FILL,  /* COUNT pages, with a sequence of words from SEED */
	SUM,   /* of COUNT pages */
	POKE,  /* 32 bits: COUNT */
	PEEK,  /* 32 bits */
	TALLY, /* how many commands this guest has had, which it keeps in a register */
};

static uint8_t port_read(uint16_t port)
{
	uint8_t value;

	__asm__ volatile("inb %1, %0" : "=a"(value) : "d"(port));
	return value;
}

static void put(uint8_t character)
{
	__asm__ volatile("outb %0, %1" : : "a"(character), "d"((uint16_t)SERIAL_DATA));
}

static uint64_t get_number(void)
{
	for (uint64_t number = 0;;) {
		uint8_t digit;

		while (!(port_read(SERIAL_STATUS) & HAS_DATA))
			for (int i = 0; i < IDLE_SPINS; i++)
				__asm__ volatile("");
		digit = port_read(SERIAL_DATA);
		if (digit < '0')
			return number;
		number = number * 16 + (digit < 'a' ? digit - '0' : digit - 'a' + 10);
	}
}

static uint64_t perform(uint64_t command, volatile void *address, uint64_t count, uint64_t seed)
{
	volatile uint64_t *words = address;
	uint64_t result = 0;

	if (command == POKE)
		*(volatile uint32_t *)address = (uint32_t)count;
	if (command == PEEK)
		result = *(volatile uint32_t *)address;
	for (uint64_t i = 0; command == FILL && i < count * WORDS_PER_PAGE; i++)
		words[i] = seed * (i + 1); /* NOLINT(clang-analyzer-core.NullDereference) */
	for (uint64_t i = 0; command == SUM && i < count * WORDS_PER_PAGE; i++)
		result += words[i] * (2 * i + 1); /* NOLINT(clang-analyzer-core.NullDereference) */
	return result;
}

void guest_main(void)
{
	for (uint64_t tally = 0;; tally++) {
		const uint64_t command = get_number(), address = get_number(), count = get_number(),
			       seed = get_number();
		/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
		const uint64_t result =
			command == TALLY ? tally : perform(command, (void *)address, count, seed);

		put('=');
		for (int shift = 60; shift >= 0; shift -= 4)
			put("0123456789abcdef"[result >> shift & 15]);
		put('\n');
	}
}
