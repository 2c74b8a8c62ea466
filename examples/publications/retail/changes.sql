-- A day of sales, deliveries and changes to the range, an hour to a transaction.
DO $$
BEGIN
  FOR hour IN 1..24 LOOP
    UPDATE stock SET quantity = CASE WHEN quantity = 0 THEN 3 ELSE quantity - 1 END WHERE (sku + hour) % 3 = 0;
    UPDATE stock SET active = NOT active WHERE sku % 24 = hour - 1;
    COMMIT;
  END LOOP;
END $$;
